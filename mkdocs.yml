site_name: obsbuf
site_description: Checked, shared-memory transport and storage for RL observations
use_directory_urls: false # so that the site opens from a folder
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the system's, and none from the network
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

extra_css: [tables.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

nav:
  - Start: [index.md, tutorial.md]
  - Jobs:
      - Declare and check: [contracts.md, checked.md, arraydict.md]
      - Collect and store:
          - vector-env.md
          - replay-buffer.md
          - compression.md
          - reading.md
          - recipes.md
          - rollout-buffer.md
          - saving.md
      - Datasets:
          - demos.md
          - demo-formats.md
          - lerobot.md
          - lerobot-export.md
          - array-formats.md
          - mappings.md
          - recorder.md
      - Scale up: [devices.md, processes.md, signals.md, ray.md]
  - Frameworks:
      - gymnasium.md
      - sb3.md
      - cleanrl.md
      - torchrl.md
      - tianshou.md
      - rsl-rl.md
      - isaac.md
      - garage.md
      - maniskill-learn.md
  - Reference:
      - api.md
      - cli.md
      - errors.md
      - formats.md
      - limits.md
      - platforms.md
      - benchmarks.md
      - corruption.md
      - reliability.md
      - architecture.md
