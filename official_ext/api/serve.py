"""`serve`. TensorFlow loads only for a run or a SavedModel."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from official_ext.api.predict import load_model
from official_ext.common import files, logs
from official_ext.common.arguments import Overrides, Paths, as_list
from official_ext.common.errors import UserError, import_extra
from official_ext.common.logs import log, quietly
from official_ext.data.images import decoding
from official_ext.inference import scenes
from official_ext.inference.predictor import Predictor
from official_ext.inference.server.uploads import UploadPredictor
from official_ext.serving import threshold

_MODULES = ("fastapi", "fastapi_offline", "python_multipart", "uvicorn")
_MAX_QUEUE = _MAX_BATCH_SIZE = 256
_TOKEN_LENGTHS = (16, 1024)


def _token(token_file: files.PathLike | None, variable: str) -> str | None:
    """It is no flag, since every user of a machine can read a command line."""
    if token_file is None:
        origin, token = variable, os.environ.get(variable, "").strip()
        if not token:
            return None
    else:
        try:
            with open(Path(token_file).expanduser(), encoding="latin-1") as file:
                origin, token = "--token_file", file.read(2 * _TOKEN_LENGTHS[1]).strip()
        except OSError as error:  # The path is not shown: it may be the token itself.
            raise UserError(f"--token_file: cannot be read ({error.strerror}). Name a file with the token.") from None
    least, most = _TOKEN_LENGTHS
    if not re.fullmatch(f"[!-~]{{{least},{most}}}", token):
        raise UserError(
            f"{origin}: needs {least} to {most:,} ASCII characters, and no space. `openssl rand -hex 24` makes a token."
        )
    return token


def _require_within(**values: tuple[int | None, int, int]) -> None:
    for name, (value, least, most) in values.items():
        if value is not None and not least <= value <= most:
            raise UserError(f"--{name}: must be from {least} to {most:,}, not {value}.")


@quietly()
def serve(
    run_or_export: files.PathLike | Predictor,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    token_file: files.PathLike | None = None,
    min_score: float | str | None = None,
    tile_size: int | None = None,
    batch_size: int = 16,
    max_bytes: int = 32 << 20,
    max_pixels: int = 40_000_000,
    max_queue: int = 32,
    timeout: float = 30,
    checkpoint: str | int | None = None,
    params_override: Overrides | Sequence[Overrides] = (),
    imports: Paths = (),
) -> None:
    """Answers `POST /predict` with `predict`'s rows. On SIGTERM or Ctrl-C it finishes its requests, and returns.

    Args:
        run_or_export: A run, an export of any format, or what `load_model` returned.
        host: Any but a loopback address needs a token.
        port: With 0, a free one, which is logged.
        token_file: Holds the token that clients must send. By default that is the variable `OFFICIAL_EXT_TOKEN`.
        min_score: As on `predict`, like `tile_size`, `checkpoint`, `params_override` and `imports`.
        batch_size: The most images that the model takes at once. It never waits for a batch to fill.
        max_bytes: The most in a request's body.
        max_pixels: The most in an image. A raster of more than four bands may have as many values as one of four.
        max_queue: The most requests that wait or run. Further ones get 503.
        timeout: The seconds that a client has to send its headers, to send its body, and to take its answer.
    """
    threshold.check(min_score, as_list(params_override))
    _require_within(
        port=(port, 0, 65_535),
        tile_size=(tile_size, 1, scenes.MAX_TILE_SIZE),
        batch_size=(batch_size, 1, _MAX_BATCH_SIZE),
        max_bytes=(max_bytes, 1, decoding.MAX_FILE_BYTES),
        max_pixels=(max_pixels, 1, decoding.MAX_PIXELS),
        max_queue=(max_queue, 1, _MAX_QUEUE),
    )
    if not 0 < timeout < math.inf:
        raise UserError(f"--timeout: must be a number of seconds above 0, not {timeout}.")
    if isinstance(run_or_export, Predictor) and (checkpoint is not None or params_override or imports):
        raise UserError(
            "This model is loaded already. Pass `checkpoint`, `params_override` and `imports` to `load_model`."
        )
    for module in _MODULES:
        import_extra(module, "serve")
    from official_ext.inference.server import app, listener

    token = _token(token_file, app.TOKEN_VARIABLE)
    with listener.listen(host, port, has_token=bool(token)) as socket:
        model = run_or_export
        if not isinstance(model, Predictor):
            model = load_model(model, checkpoint=checkpoint, params_override=params_override, imports=imports)
        model = model.in_tiles(tile_size, batch_size).at_threshold(min_score)
        if model.takes_threshold and model.min_score is not None and min_score is None:
            log.info("Using the threshold %s. --min_score sets another.", model.min_score)
        if tile_size and model.takes_rasters and not model.mask_kind:
            log.warning("--tile_size has no effect: this model takes each raster in one piece.")
        uploads, url = UploadPredictor(model, max_pixels, batch_size, tile_size), listener.url_of(socket)
        with (
            logs.logging_to(Path(os.devnull)),  # The held-back complaints of decoders would pile up on the disk.
            app.application(uploads, app.Limits(max_bytes, max_queue, timeout), token, host) as application,
            listener.running(application, socket, timeout, until_signal=True),
        ):
            log.info("Serving on %s%s. Its API is described at /docs.", url, ", with a token" * bool(token))
