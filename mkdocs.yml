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

plugins:
  - search
  - autorefs: { link_titles: false } # they would show private paths
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # the source is read, never imported
            extensions: [docs/public_view.py]
            docstring_options: { warnings: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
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
      - sb3.md
      - cleanrl.md
      - torchrl.md
      - tianshou.md
      - rsl-rl.md
      - isaac.md
      - garage.md
      - maniskill-learn.md
  - Reference: [api.md, cli.md, errors.md, formats.md, limits.md, platforms.md]
  - Evidence: [benchmarks.md, corruption.md, reliability.md]
  - Inside: [architecture.md]
