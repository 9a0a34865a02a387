site_name: stationkeep
site_description: Keeps a TensorFlow training run on course
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"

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
