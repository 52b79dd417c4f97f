site_name: treadle
site_description: Runs PyTorch scripts for small and medium networks faster, unchanged
strict: true
use_directory_urls: false # Links then work from a folder, without a server.
hooks: [scripts/site_hooks.py]
watch: [README.md, CHANGELOG.md, examples]
not_in_nav: |
  /examples/*

theme:
  name: readthedocs
  highlightjs: false # Pygments colours the code, so a page loads nothing from another host.
  navigation_depth: 3
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - sane_lists
  - toc: { permalink: true }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - from-pytorch.md
      - pytorch.md
      - examples/index.md
  - Guides:
      - compile.md
      - training.md
      - files.md
      - precision.md
      - func.md
      - rewrites.md
      - distributed.md
      - gpu.md
      - onnx.md
      - deploy.md
      - sklearn.md
      - neighbors.md
      - Chess:
          - chess.md
          - chess-formats.md
          - chess-engine.md
          - chess-strength.md
  - Reference:
      - reference.md
      - differences.md
      - performance.md
      - API: [] # The hooks fill this in.
      - changelog.md
      - Licence: licence.md
  - Internals:
      - architecture.md
      - walkthrough.md
      - contributing.md
