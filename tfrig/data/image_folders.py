"""Reads a folder of images, with a folder for each class, as byte pixels of one size."""

import logging
import math
import re
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tfrig.common.errors import InputError
from tfrig.common.text import itemized
from tfrig.data.file_formats import SUPPORTED_FORMATS, check_size, is_hidden
from tfrig.data.raw_data import Array, RawData, Split
from tfrig.data.read_options import Rules
from tfrig.host.paths import escape_bytes

log = logging.getLogger(__name__)

_SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation"),
}
#: A word in a name such as training_set, seg_test or TrainData.
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
#: The end of a word such as testset.
_WORD_SUFFIX = re.compile("(set|data|images)$")

_FILE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_PILLOW_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
#: The longer side of images that have to be resized anyway.
_MAX_RESIZED_SIDE = 128
#: The EXIF orientations that swap width and height.
_QUARTER_TURNS = (5, 6, 7, 8)
#: The backgrounds for transparent images with their gray levels, in order of preference.
_BACKGROUNDS = {"white": 255, "black": 0, "gray": 128}
#: A difference of fewer levels than this, of 255, is hardly visible.
_MIN_VISIBLE_LEVELS = 32


def read_images(folder: Path, rules: Rules) -> RawData:
    split_folders, unused = _find_split_folders(folder, rules)
    images, other_files = _list_images(split_folders)
    classes = sorted(set().union(*images.values()))
    if len(classes) < 2:
        seen = f"only the class {classes[0]!r}" if classes else "no IDX or Parquet files, and no folders of images"
        raise InputError(f"{folder} has {seen}. {SUPPORTED_FORMATS}")

    files: dict[str, list[Path]] = {split: [] for split in images}
    labels: dict[str, list[int]] = {split: [] for split in images}
    for split, by_class in images.items():
        for class_id, name in enumerate(classes):
            for file in by_class.get(name, ()):
                files[split].append(file)
                labels[split].append(class_id)
    xs, remarks = _decode_all(folder, files, rules)

    raw = RawData(
        {split: Split([x], np.array(labels[split], np.int32)) for split, x in xs.items()},
        classes=[escape_bytes(name) for name in classes],
        label="the folder's name",
        remarks=remarks,
    )
    unused += other_files
    if unused:
        raw.left_out.append(itemized(_relative_names(folder, unused), 4))
    return raw


# Finding the splits and the classes


def _find_split_folders(folder: Path, rules: Rules) -> tuple[dict[str, Path], list[Path]]:
    """Return each split's folder of classes, and what lies beside those folders."""
    # A split's folder holds folders: `train` with only images in it is a class of vehicle.
    nested = [subfolder for subfolder in _subfolders(folder) if _subfolders(subfolder)]
    if rules.finds_splits_by_word:
        found = _splits_by_word(folder, nested)
        split_folders = {split: _skip_repeated_folder(one) for split, one in found.items()}
    else:
        found = {split: one for split in _SPLIT_WORDS for one in nested if _split_called(one.name) == split}
        split_folders = found
    if "train" not in found:
        return {"train": folder}, []
    return split_folders, [entry for entry in _entries(folder) if entry not in found.values()]


def _splits_by_word(folder: Path, nested: list[Path]) -> dict[str, Path]:
    """Return the folders whose names mention a split, or nothing if they are classes."""
    candidates = {split: [one for one in nested if _split_mentioned(one.name) == split] for split in _SPLIT_WORDS}
    if not _has_training_split(folder, candidates["train"]):
        _refuse_unnamed_splits(folder, nested)
        return {}
    found = {}
    for split, folders in candidates.items():
        exact = [one for one in folders if _split_called(one.name)]
        choices = exact or folders
        if len(choices) > 1:
            names = itemized(_relative_names(folder, choices), 4)
            raise InputError(f"{folder} has several folders for the {split} split: {names}. Keep one.")
        if choices:
            found[split] = choices[0]
    return found


def _split_called(name: str) -> str | None:
    """Return the split that a whole name stands for."""
    return _split_among({name.lower()})


def _split_mentioned(name: str) -> str | None:
    """Return the split that a word in a name stands for."""
    return _split_among({_WORD_SUFFIX.sub("", word.lower()) for word in _WORD.findall(name)})


def _split_among(words: set[str]) -> str | None:
    for split, spellings in _SPLIT_WORDS.items():
        if words.intersection(spellings):
            return split
    return None


def _has_training_split(folder: Path, candidates: list[Path]) -> bool:
    """Return whether a folder that mentions training is a split. `bullet_train` among other classes is not."""
    if not candidates:
        return False
    if any(_split_called(one.name) for one in candidates):
        return True
    others = [one for one in _subfolders(folder) if one not in candidates]
    return not others or any(_split_mentioned(one.name) for one in others)


def _refuse_unnamed_splits(folder: Path, nested: list[Path]) -> None:
    """Refuse folders that all hold the same folders, since those may be the classes."""
    if len(nested) < 2 or nested != _subfolders(folder):
        return
    inner_names = [{inner.name for inner in _subfolders(_skip_repeated_folder(outer))} for outer in nested]
    shared = {name for name in set.intersection(*inner_names) if not _split_mentioned(name)}
    if len(shared) > 1:
        raise InputError(
            f"{folder}: {itemized(_relative_names(folder, nested), 4)} each hold the folders "
            f"{itemized(sorted(map(repr, shared)), 4)}, so either could be the classes. "
            "Call the splits' folders train, test and val, each with a folder for each class. "
            "If the outer folders are the classes, move the images up into them."
        )


def _skip_repeated_folder(folder: Path) -> Path:
    """Return `train/train` for `train`, as unpacking an archive often leaves it, or else the folder itself."""
    repeated = folder / folder.name
    return repeated if _subfolders(folder) == [repeated] and _subfolders(repeated) else folder


def _list_images(split_folders: dict[str, Path]) -> tuple[dict[str, dict[str, list[Path]]], list[Path]]:
    """Return the image files by split and class, and all other files."""
    images: dict[str, dict[str, list[Path]]] = {split: {} for split in split_folders}
    other_files = []
    outside_classes = []
    for split, folder in split_folders.items():
        for entry in _entries(folder):
            if not entry.is_dir():
                outside_classes.append(entry)
                continue
            for file in _files_within(entry):
                if file.suffix.lower() in _FILE_SUFFIXES and file.is_file():
                    images[split].setdefault(entry.name, []).append(file)
                else:
                    other_files.append(file)
    return images, other_files + outside_classes


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))


def _subfolders(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir()]


def _files_within(folder: Path) -> list[Path]:
    """Return a folder's files at any depth. Links to folders are not followed, since they may lead in a circle."""
    files = []
    for entry in _entries(folder):
        if entry.is_dir() and not entry.is_symlink():
            files += _files_within(entry)
        else:
            files.append(entry)
    return files


def _relative_names(folder: Path, paths: list[Path]) -> list[str]:
    return [repr(str(path.relative_to(folder))) for path in paths]


# Decoding the images


@dataclass
class _Decoder:
    """Converts images to one size, colour mode and range, which it first chooses from all of them."""

    #: The first letters of Pillow's modes with 16 or 32 bits a pixel.
    deep_modes: tuple[str, ...]
    #: The values of such pixels that become black and white.
    deep_range: tuple[float, float] = (0, 2**16)
    size: tuple[int, int] = (1, 1)  # width and height
    is_gray: bool = True
    background: str = "white"
    remarks: list[str] = field(default_factory=list)
    #: The files that could not be decoded, once for each attempt.
    failed: list[Path] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        width, height = self.size
        return (height, width) if self.is_gray else (height, width, 3)

    def choose_size_and_mode(self, files: list[Path]) -> list[Path]:
        """Choose the size and the colour mode from the files' headers. Return those that are deep or transparent."""
        sizes = []
        deep_or_transparent = []
        for file in files:
            with self._noting_failure(file), Image.open(file, formats=_PILLOW_FORMATS) as image:
                is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
                sizes.append((image.height, image.width) if is_turned else image.size)
                if not image.mode.startswith(("1", "L", *self.deep_modes)):
                    self.is_gray = False
                if image.mode.startswith(self.deep_modes) or image.has_transparency_data:
                    deep_or_transparent.append(file)
        if len(set(sizes)) == 1:
            self.size = sizes[0]
        elif sizes:
            median_width = statistics.median_low(width for width, _ in sizes)
            median_height = statistics.median_low(height for _, height in sizes)
            factor = min(1, _MAX_RESIZED_SIDE / max(median_width, median_height))
            width = max(1, round(median_width * factor))
            height = max(1, round(median_height * factor))
            self.size = (width, height)
            self.remarks.append(f"The images have {len(set(sizes)):,} sizes, and are all resized to {width}x{height}.")
        return deep_or_transparent

    def choose_range_and_background(self, deep_or_transparent: list[Path]) -> None:
        """Choose the range of deep pixels and the background, so that the images keep their contrast.

        Both are the same for all images, since their brightness may tell the classes apart.
        """
        extremes: list[float] = []
        invisible_counts = dict.fromkeys(_BACKGROUNDS, 0)
        for file in deep_or_transparent:
            with self._noting_failure(file), Image.open(file, formats=_PILLOW_FORMATS) as image:
                if image.mode.startswith(self.deep_modes):
                    values = np.asarray(image)
                    finite = values[np.isfinite(values)]
                    if finite.size:
                        extremes += [float(finite.min()), float(finite.max())]
                else:
                    for background in _backgrounds_that_hide(image):
                        invisible_counts[background] += 1
        if extremes:
            self.deep_range = _full_range(min(extremes), max(extremes))
            low, high = self.deep_range
            self.remarks.append(f"Pixels of 16 or 32 bits are scaled: {low:g} becomes black, and {high:g} white.")
        self.background = min(_BACKGROUNDS, key=lambda background: invisible_counts[background])
        if self.background != "white":
            self.remarks.append(f"Transparent images get a {self.background} background, since some vanish on white.")

    def decode(self, files: list[Path]) -> Array:
        x = np.zeros((len(files), *self.shape), np.uint8)
        for row, file in enumerate(files):
            with self._noting_failure(file), Image.open(file, formats=_PILLOW_FORMATS) as image:
                x[row] = self._pixels(image)
        return x

    def _pixels(self, image: Image.Image) -> Array:
        longer_side = max(self.size)
        image.draft(None, (longer_side, longer_side))  # a large JPEG is decoded at a fraction of its size
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith(self.deep_modes):
            # convert() would clip these to 255: https://github.com/python-pillow/Pillow/issues/1108
            low, high = self.deep_range
            levels = 256 * (np.asarray(image, np.float64) - low) / (high - low)
            image = Image.fromarray(np.nan_to_num(levels).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image.convert("RGBA"))
        image = image.convert("L" if self.is_gray else "RGB")
        return np.asarray(image.resize(self.size, Image.Resampling.BILINEAR))

    @contextmanager
    def _noting_failure(self, file: Path) -> Iterator[None]:
        """Add the file to ``failed``, and carry on, if it cannot be decoded."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            if getattr(error, "errno", None):  # the operating system's own error, and not one about the content
                raise
            log.debug("%r cannot be decoded", file, exc_info=True)
            self.failed.append(file)


def _decode_all(folder: Path, files: dict[str, list[Path]], rules: Rules) -> tuple[dict[str, Array], list[str]]:
    """Return each split's images as one array, and remarks on how they were converted."""
    all_files = [file for split_files in files.values() for file in split_files]
    decoder = _Decoder(deep_modes=("I", "F") if rules.keeps_image_contrast else ("I",))
    deep_or_transparent = decoder.choose_size_and_mode(all_files)
    width, height = decoder.size
    check_size(len(all_files) * math.prod(decoder.shape), f"At {width}x{height}, the images of {folder} take")
    if rules.keeps_image_contrast:
        decoder.choose_range_and_background(deep_or_transparent)
    xs = {split: decoder.decode(split_files) for split, split_files in files.items()}
    if decoder.failed:
        names = _relative_names(folder, list(dict.fromkeys(decoder.failed)))
        raise InputError(f"{folder}: {len(names):,} image(s) are damaged or too large: {itemized(names)}. Remove them.")
    if rules.keeps_image_contrast:
        decoder.remarks += _check_contrast(folder, xs["train"])
    return xs, decoder.remarks


def _full_range(low: float, high: float) -> tuple[float, float]:
    """Return 0 and a power of two, such as 1 or 4096, unless the values use little of that range or are negative."""
    if low == high:
        return low, low + 1
    if low < 0:
        return low, high
    next_power_of_two = 1.0 if high == 1 else float(2 ** (np.floor(np.log2(high)) + 1))
    if high - low >= next_power_of_two / 4:
        return 0, next_power_of_two
    return low, high


def _backgrounds_that_hide(image: Image.Image) -> list[str]:
    """Return the backgrounds on which nothing of a partly transparent image would show."""
    pixels = np.asarray(image.convert("RGBA"))
    colours = pixels[..., :3]
    alpha = pixels[..., 3]
    if alpha.min() == alpha.max():
        return []
    opaque = colours[alpha > alpha.max() // 2]
    darkest = int(opaque.min())
    brightest = int(opaque.max())
    contrasts = {name: max(level - darkest, brightest - level) for name, level in _BACKGROUNDS.items()}
    return [name for name, contrast in contrasts.items() if contrast < _MIN_VISIBLE_LEVELS]


def _check_contrast(folder: Path, x: Array) -> list[str]:
    """Refuse images that are all blank, and return a remark on ones that are all dim."""
    if not x.size:
        return []
    cause = "Only the upper 8 bits of 16-bit colour images are read. Save them with 8 bits, or as grayscale."
    brightest = x.max()
    if brightest == x.min():
        raise InputError(f"{folder}: all images are blank, with every pixel at {brightest} of 255. {cause}")
    if brightest < _MIN_VISIBLE_LEVELS:
        return [f"The images are dim: no pixel is above {brightest} of 255. {cause}"]
    return []
