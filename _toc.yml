format: jb-book
root: book/index
parts:
  - caption: In a hurry
    chapters:
      - file: book/out_of_memory
      - file: book/cheat_sheet
  - caption: Chapters
    chapters:
      - file: notebooks/00_measuring
      - file: notebooks/01_dice_memory
      - file: notebooks/02_custom_function
      - file: notebooks/03_unet_oom
      - file: notebooks/04_tensor_growth
      - file: notebooks/05_gather_scatter
      - file: notebooks/06_making_it_fit
      - file: notebooks/07_whole_brain
      - file: notebooks/08_predicting
  - caption: Guides
    chapters:
      - file: book/running
      - file: book/devices
      - file: book/losses
      - file: book/switching
      - file: book/slabs
      - file: book/nnunet
      - file: book/peak
      - file: book/leaks
      - file: book/gpu
  - caption: Reference
    chapters:
      - file: book/glossary
      - file: book/api
      - file: book/commands
      - file: book/special_cases
      - file: book/benchmarks
      - file: book/results
      - file: book/contributing
