# Serves an export over HTTP. In a clone:
#
#   docker build --build-context export=runs/boxes/export-onnx --tag=my-model .
#   docker run --env OFFICIAL_EXT_TOKEN --publish=127.0.0.1:8000:8000 my-model
#
# RUNTIME is `onnxruntime`, `ai-edge-litert` for TFLite, or `tensorflow` for a SavedModel.
# Add `rasterio` to it for GeoTIFFs, and `pi-heif` for HEIC.
FROM python:3.11-slim
ARG RUNTIME=onnxruntime

# Only what serving imports: the package's other dependencies are for training.
COPY constraints.txt /source/
RUN pip install --no-cache-dir --constraint /source/constraints.txt $RUNTIME \
    fastapi fastapi-offline python-multipart uvicorn \
    absl-py argcomplete filelock google-crc32c lxml numpy opencv-python-headless pillow platformdirs protobuf \
    psutil pycocotools pyyaml shapely tqdm
COPY LICENSE README.md pyproject.toml setup.cfg setup.py /source/
COPY official_ext /source/official_ext
RUN pip install --no-cache-dir --no-deps /source

COPY --from=export --chown=65534:65534 . /model
USER 65534:65534
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
# It refuses to start on this address without a token.
ENTRYPOINT ["official-ext", "serve", "/model", "--host=0.0.0.0"]
