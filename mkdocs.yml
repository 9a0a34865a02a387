site_name: stationkeep
site_description: Keeps a TensorFlow training run on course
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Troubleshooting: troubleshooting.md
  - Comparison: comparison.md
  - Guides:
      - guides/keras-script.md
      - guides/own-loop.md
      - guides/trainer.md
      - guides/orbit.md
      - guides/bad-steps.md
      - guides/experiments.md
      - guides/watching.md
      - guides/trackers.md
      - guides/actions.md
      - guides/averaging.md
      - guides/shipping.md
      - guides/unattended.md
      - guides/devices.md
  - Reference:
      - api.md
      - reference/glossary.md
      - reference/keras-fit.md
      - reference/custom-loop.md
      - reference/trainer.md
      - reference/controllers.md
      - reference/recovery.md
      - reference/experiments.md
      - reference/data.md
      - reference/diagnosis.md
      - reference/stability.md
      - reference/actions.md
      - reference/averaging.md
      - reference/pruning.md
      - reference/export.md
      - reference/long-runs.md
      - reference/buckets.md
      - reference/watching.md
      - reference/trackers.md
      - reference/formats.md
      - reference/strategies.md
      - reference/accelerators.md
      - reference/large-models.md
      - reference/performance.md
  - Contributing:
      - contributing/index.md
      - contributing/architecture.md
      - contributing/private-names.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # It would be fetched.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

extra:
  generator: false
  # site_hooks.py writes it. Without a script of such a name, the offline plugin fetches one.
  polyfills: [assets/instead-of-iframe-worker.js]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that the pages have as Markdown.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # The site needs no TensorFlow.
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
