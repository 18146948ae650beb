# `torchdiet build` copies this file to a staging folder, beside notebooks that it has already
# executed, and adds the repository's address when that is known.
title: Where Did the Memory Go?
author: the torchdiet contributors
copyright: "2026"
only_build_toc_files: true
exclude_patterns: [".*", "_build"]

execute:
  execute_notebooks: "off"

parse:
  myst_enable_extensions: [colon_fence, dollarmath] # no bare links: a file's name must stay text

sphinx:
  recursive_update: true # or html_theme_options below would drop the Colab button
  config:
    autodoc_member_order: bysource
    autodoc_typehints: none
    copybutton_prompt_is_regexp: true # or the API's examples are copied with their prompts
    copybutton_prompt_text: '>>> |\.\.\. '
    default_role: literal # docstrings quote code as Markdown does
    extensions: # in place of Jupyter Book's list, whose sphinx_thebe throws an error on every page
      - jupyter_book
      - myst_nb
      - sphinx.ext.autodoc
      - sphinx.ext.napoleon
      - sphinx.ext.viewcode
      - sphinx_book_theme
      - sphinx_comments
      - sphinx_copybutton
      - sphinx_design
      - sphinx_external_toc
      - sphinx_togglebutton
      - torchdiet.publish.extensions.formulas
      - torchdiet.publish.extensions.oom_page
      - torchdiet.publish.extensions.search
    html_css_files: [book.css]
    html_js_files: [figures.js, tables.js]
    html_math_renderer: mathml
    html_static_path: [book/_static]
    html_theme_options:
      home_page_in_toc: true
      navbar_persistent: [] # or the theme shows a second search bar
    myst_heading_anchors: 3
    napoleon_use_ivar: true
    nb_merge_streams: true
    nb_output_stderr: remove
    nb_render_markdown_format: myst
    search_phrases: # each page comes first for these
      book/out_of_memory: [CUDA out of memory, OOM, OutOfMemoryError, fragmentation, will it fit]
      book/switching: [DiceCELoss, DC_and_CE_loss, MONAI, nnU-Net, nnunet]
      notebooks/00_measuring: [nvidia-smi, max_memory_allocated, memory snapshot, profiler]
      notebooks/01_dice_memory: [Dice loss]
      notebooks/02_custom_function: [autograd.Function, gradcheck]
      notebooks/03_unet_oom: [CUDA out of memory, OOM, UNet, U-Net, checkpointing, empty_cache]
      notebooks/04_tensor_growth: [memory leak, retain_graph]
      notebooks/05_gather_scatter: [gather, scatter, index_put_]
      notebooks/06_making_it_fit: [OOM, UNet, U-Net, autocast, half precision]
      notebooks/08_predicting: [inference, prediction, sliding window, sliding_window_inference, export]
