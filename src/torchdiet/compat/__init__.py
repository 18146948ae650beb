"""Drop-in versions of other libraries' Dice losses, with the same names, arguments and results.

Each is that library's formula over `torchdiet.dice_sums`. None of them imports the library.

    nnunet.py  nnU-Net's losses. Start here, as its formula is the shortest
    monai.py   MONAI's losses
    focal.py   the focal term of MONAI's `DiceFocalLoss`
    smp.py     the losses of segmentation_models_pytorch
    shared.py  recognising a user's activation, and the sums and cross-entropy that all need

The losses of another library would go in a new module beside these, built on `shared.sums_of`.
"""
