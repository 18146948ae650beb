"""Scans and label maps, to and from NIfTI files."""

import gzip
import math
import os
import shutil
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdiet.display.units import format_shape

_MAX_VOXELS = 2**31  # 1290³; a 0.5 mm head scan has 2% of that
_MAX_LABELS = 4096  # more than any atlas has

# The header fields that place voxels in the world. Programs differ over which ones they believe.
_GEOMETRY = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True, repr=False, eq=False)
class Volume:
    """A 3D image and its place in the world.

    Attributes:
        data: (X, Y, Z), contiguous, in the file's voxel order.
        affine: (4, 4) float64, from voxel indices to world coordinates.
    """

    data: Tensor
    affine: np.ndarray
    _header: Any = field(default=None, kw_only=True)  # nibabel's, if this came from a file

    def __repr__(self) -> str:
        return f"<Volume of {format_shape(self.data.shape)} {self.data.dtype} voxels>"


def load_image(path: str | os.PathLike[str]) -> Volume:
    """Read a `.nii` or `.nii.gz` scan as float32, with the file's scale factor applied.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If it is damaged, is not one 3D NIfTI volume, or has over 2³¹ voxels. That
            is 1290³, some 40 times a head scanned at 0.5 mm.
    """
    voxels, image = _read(Path(path))
    return _volume(np.ascontiguousarray(voxels, dtype=np.float32), image)


def load_labels(path: str | os.PathLike[str]) -> Volume:
    """Read a `.nii` or `.nii.gz` label map as int64, keeping the file's ids.

    Ids stored as floats or with a scale factor are rounded, since 2.9999 means 3. To number ids
    with gaps from 0, use `ids, labels = volume.data.unique(return_inverse=True)`; `ids[labels]`
    undoes it.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: As for `load_image`, and if the file looks like a scan or a probability map:
            its values are not finite, lie more than 0.3 from a whole number, are fractions of 1,
            are of more than 4096 kinds, or shade from voxel to voxel and form no regions.
    """
    voxels, image = _read(Path(path))
    if objection := _why_not_labels(voxels):
        raise ValueError(
            f"{path} holds {objection}; it looks like a scan or a probability map, not labels"
        )
    if voxels.dtype.kind == "f":
        voxels = np.rint(voxels)
    return _volume(np.ascontiguousarray(voxels, dtype=np.int64), image)


def save_labels(path: str | os.PathLike[str], labels: Tensor | np.ndarray, like: Volume) -> None:
    """Write a label map that overlays `like` voxel for voxel, as `.nii` or `.nii.gz`.

    The file appears whole or not at all, so a failure leaves an older file at `path` as it was.
    It takes the geometry of `like`'s header, and none of its descriptions or extensions.

    Args:
        path: Where to write. The name decides whether the file is compressed.
        labels: (X, Y, Z) whole numbers in `like`'s voxel order, on any device; leading axes of 1
            are dropped. They are written as they are, in a small integer type that holds them.
        like: The scan or label map whose affine the file gets.

    Raises:
        FileNotFoundError: If the folder does not exist.
        ValueError: If the name, the shape or the values do not fit.

    Example:
        >>> atlas = torchdiet.load_labels("atlas.nii.gz")  # doctest: +SKIP
        >>> ids, classes = atlas.data.unique(return_inverse=True)  # doctest: +SKIP
        >>> torchdiet.save_labels("copy.nii.gz", ids[classes], like=atlas)  # doctest: +SKIP
    """
    path = Path(path)
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise ValueError(f"cannot write {path}: the name must end in .nii or .nii.gz")
    if not isinstance(like, Volume):
        raise TypeError(f"like must be a Volume, as load_image returns, not {type(like).__name__}")
    content = _image_like(_compact_ids(labels, tuple(like.data.shape)), like).to_bytes()
    if path.suffix.lower() == ".gz":
        content = gzip.compress(content, compresslevel=6, mtime=0)
    _write_whole(path, content)


def _volume(voxels: np.ndarray, image: Any) -> Volume:
    return Volume(torch.from_numpy(voxels), np.array(image.affine), _header=image.header)


def _read(path: Path) -> tuple[np.ndarray, Any]:
    """The (X, Y, Z) voxels with the file's scale factor applied, and nibabel's image."""
    from nibabel.filebasedimages import ImageFileError
    from nibabel.spatialimages import HeaderDataError

    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}" + ", only a folder" * path.is_dir())
    try:
        with _open(path) as file:
            image = _parse(file)
            _check_length(file, image.dataobj)
            return np.asarray(image.dataobj).reshape(image.shape[:3]), image
    except PermissionError:
        raise
    except (EOFError, OSError, OverflowError, zlib.error) as error:
        raise ValueError(f"cannot read {path}: it is truncated or damaged ({error})") from error
    except (ValueError, ImageFileError, HeaderDataError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def _open(path: Path) -> Any:
    """Go by the content, since browsers unpack a download and leave ".gz" on its name."""
    from nibabel.openers import ImageOpener

    with path.open("rb") as file:
        if file.read(2) == b"\x1f\x8b":
            return gzip.open(path)
    return path.open("rb") if path.suffix.lower() == ".gz" else ImageOpener(str(path)).fobj


def _parse(file: Any) -> Any:
    """An image whose header is checked, and whose voxels are not yet read."""
    import nibabel

    start = file.read(540)
    kinds = (nibabel.Nifti1Image, nibabel.Nifti2Image)
    kind = next((k for k in kinds if k.header_class.may_contain_header(start)), None)
    if kind is None:
        raise ValueError("it is not a NIfTI file")
    file.seek(0)
    image = kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
    shape = image.shape
    if len(shape) < 3 or any(side != 1 for side in shape[3:]) or min(shape) < 1:
        raise ValueError(f"its shape is {format_shape(shape)}, not one 3D volume")
    if math.prod(shape) > _MAX_VOXELS:
        raise ValueError(f"it declares {format_shape(shape)} voxels; the limit is 2³¹")
    if image.get_data_dtype().kind not in "iuf":
        raise ValueError(f"its voxels are {image.get_data_dtype()}, not real numbers")
    if image.dataobj.offset < image.header.single_vox_offset:
        raise ValueError("it is a header with no voxels; convert a .hdr and .img pair to .nii")
    return image


def _check_length(file: Any, voxels: Any) -> None:
    """Find the last voxel before nibabel allocates whatever the header asks for."""
    file.seek(voxels.offset + math.prod(voxels.shape) * voxels.dtype.itemsize - 1)
    if not file.read(2):  # asking for a byte more makes gzip verify its checksum
        raise EOFError(f"it ends before its {format_shape(voxels.shape)} voxels do")


def _why_not_labels(voxels: np.ndarray) -> str | None:
    """What these voxels hold that a label map would not."""
    values = np.unique(voxels).astype(np.float64)
    if not np.isfinite(values).all():
        return "NaN or infinity"
    if (largest := np.abs(values).max()) >= 2.0**63:
        return f"{largest:.4g}"
    error, kinds = np.abs(values - np.rint(values)), len(np.unique(np.rint(values)))
    if error.max() > 0.3:  # a scale factor has moved an atlas's ids by 0.23
        return f"{values[error.argmax()]:.4g}"
    if error.max() > 1e-3 and values[0] > -1e-3 and values[-1] < 1 + 1e-3 and len(values) > kinds:
        return f"fractions of 1, such as {values[error.argmax()]:.4g}"
    if kinds > _MAX_LABELS:
        return f"{kinds:,} different values"
    if kinds > 32 and _is_shaded(voxels):
        return f"{kinds:,} values that shade from voxel to voxel and form no regions"
    return None


def _is_shaded(voxels: np.ndarray) -> bool:
    """Whether neighbours are alike but seldom equal, which gives away an 8-bit scan.

    Among MRIcron's templates, 81-97% of neighbours are equal in atlases and 0-24% in scans.
    """
    rows = np.moveaxis(voxels, np.argmax(voxels.shape), -1)
    step = math.ceil(math.sqrt(voxels.size / 2**20))  # a sample of the rows is enough
    rows = np.rint(rows[::step, ::step].astype(np.float64))
    inside = (rows[..., 1:] != 0) & (rows[..., :-1] != 0)
    here, beside = rows[..., 1:][inside], rows[..., :-1][inside]
    if len(here) < 10_000 or np.mean(here == beside) > 0.3:
        return False
    anywhere = np.random.default_rng(0).permutation(beside)
    return bool(np.abs(here - beside).mean() < 0.8 * np.abs(here - anywhere).mean())


def _compact_ids(labels: Tensor | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`labels` in the first of NIfTI's widely read integer types that holds them."""
    if isinstance(labels, Tensor):
        labels = labels.detach().cpu()
        labels = (labels.float() if labels.dtype == torch.bfloat16 else labels).numpy()
    ids = np.asarray(labels)
    if len(shape) != 3 or ids.shape[-3:] != shape or ids.size != math.prod(shape):
        raise ValueError(
            f"labels have shape {format_shape(ids.shape)} but like has {format_shape(shape)}; "
            "give one id for each voxel of a 3D volume"
        )
    if ids.dtype.kind not in "biuf":
        raise ValueError(f"labels must be whole numbers, but are {ids.dtype}")
    if ids.dtype.kind == "f" and (wrong := ~np.isfinite(ids) | (ids != np.rint(ids))).any():
        raise ValueError(
            f"labels must be whole numbers, but hold {ids[wrong][0]:.4g}; "
            "take the argmax of probabilities first"
        )
    low, high = int(ids.min()), int(ids.max())
    for dtype in (np.uint8, np.int16, np.int32, np.int64):
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return ids.reshape(shape).astype(dtype)
    raise ValueError(f"labels range from {low:.4g} to {high:.4g}, beyond a 64-bit integer")


def _image_like(ids: np.ndarray, like: Volume) -> Any:
    import nibabel

    affine = np.asarray(like.affine, dtype=np.float64)
    if affine.shape != (4, 4) or not np.isfinite(affine).all():
        raise ValueError(f"like.affine must be a finite 4×4 matrix, but is {affine.tolist()}")
    wide = isinstance(like._header, nibabel.Nifti2Header) or max(ids.shape) >= 2**15
    kind = nibabel.Nifti2Image if wide else nibabel.Nifti1Image
    header = kind.header_class()
    header.set_data_shape(ids.shape)
    header.set_intent("label")
    if like._header is not None:
        for name in _GEOMETRY:
            header[name] = like._header[name]
    # nibabel keeps the header's geometry if it agrees with the affine, and else rewrites it.
    return kind(ids, affine, header, dtype=ids.dtype)


def _write_whole(path: Path, content: bytes) -> None:
    """Write beside `path`, then rename, which is atomic."""
    target = path.resolve()  # write through a link, as open() would
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {path}: it is a folder")
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {path}: it is read-only")
    with tempfile.TemporaryDirectory(prefix=".torchdiet-", dir=target.parent) as folder:
        draft = Path(folder, "draft")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
