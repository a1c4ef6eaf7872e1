site_name: official-ext
strict: true
exclude_docs: "*.py*"

theme:
  name: material
  font: false  # They would come from another host.
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

# The site works from a folder, with no server. `offline` would fetch a polyfill if none had this name.
plugins:
  - search: {separator: '[\s\-,:;=()\[\]"/]+|\.(?!\d)'}
  - offline
extra:
  polyfills: [assets/iframe-worker.js]

extra_css: [assets/style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - guides/labelling_tools.md
      - guides/choose_a_model.md
      - guides/classification.md
      - guides/detection.md
      - guides/oriented_boxes.md
      - guides/keypoints.md
      - guides/segmentation.md
      - guides/instance_segmentation.md
      - guides/land_cover.md
      - guides/tiles.md
      - guides/reproduce.md
      - guides/training.md
      - guides/fine_tuning.md
      - guides/distillation.md
      - guides/evaluation.md
      - guides/data_leakage.md
      - guides/audit.md
      - guides/prelabels.md
      - guides/predict.md
      - guides/tracking.md
      - guides/export.md
      - guides/serve.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/sweeps.md
      - guides/logging.md
      - guides/python.md
      - guides/model_garden.md
  - Reference:
      - reference/cli.md
      - reference/configuration.md
      - reference/config_keys.md
      - reference/api.md
      - reference/data.md
      - reference/class_labels.md
      - reference/boxes.md
      - reference/masks.md
      - reference/images.md
      - reference/auto_settings.md
      - reference/input.md
      - reference/models.md
      - reference/metrics.md
      - reference/runs.md
      - reference/outputs.md
      - reference/exports.md
      - reference/http.md
      - benchmarks.md
  - Extending:
      - extending/tasks.md
      - extending/backbones.md
      - extending/decoders.md
      - extending/losses.md
      - extending/readers.md
      - extending/kinds.md
      - extending/fields.md
      - extending/export_formats.md
      - extending/callbacks.md
  - Development:
      - architecture.md
      - contributing.md
