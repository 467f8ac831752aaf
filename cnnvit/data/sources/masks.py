"""Finds the masks and thumbnails that lie among the photos."""

import math
import re
from collections import Counter, defaultdict

import numpy as np

from cnnvit.data.pixels import UNREADABLE, resize
from cnnvit.data.sources.files import Files, Key
from cnnvit.data.sources.names import stem
from cnnvit.data.sources.source import Opener, load

THUMBNAILS = re.compile(r"(?i)_?thumb(s|nails?)")
MARK = re.compile(r"(?i)mask|thumb|preview|small|label|annot|seg|truth|trimap|(\b|_)gt")
LOOKED_AT = 8  # pairs of each kind
FLAT = 0.85  # the share of a mask's pixels that equal their neighbour


def find_companions(images: list[Key], files: Files) -> set[Key]:
    """Their names pair them with a photo, as 7.png, 7_mask.png or masks/7.png with 7.jpg. Their
    pixels then decide for each such kind, since "mask" and "thumbs" may well be classes."""
    found: set[Key] = set()
    for pairs in _pairs_by_kind(images).values():
        some = pairs[:: math.ceil(len(pairs) / LOOKED_AT)]
        if np.mean([_accompanies(files[own], files[photo]) for own, photo in some]) > 0.5:
            found.update(own for own, _ in pairs)
    # A folder of thumbnails in the midst of as many photos is no class, whatever its files' names.
    counts = Counter(key[:-1] for key in images)
    for key in images:
        folder = key[:-1]
        if folder and THUMBNAILS.fullmatch(folder[-1]) and counts[folder[:-1]] >= counts[folder]:
            found.add(key)
    return found


def _pairs_by_kind(images: list[Key]) -> dict[tuple[Key, str], list[tuple[Key, Key]]]:
    """Images that are named after a photo, with that photo, by what sets their names apart."""
    marks = {key[:-1]: tuple(filter(MARK.search, key[:-1])) for key in images}
    by_stem: dict[str, dict[Key, list[Key]]] = defaultdict(lambda: defaultdict(list))
    for key in images:
        by_stem[stem(key[-1])][key[:-1]].append(key)
    kinds = defaultdict(list)
    for key in images:
        folder, name = key[:-1], key[-1]
        pieces = re.split(r"([ _.-])", stem(name))
        for kept in (pieces, pieces[:-2], pieces[2:], pieces[:-4]):
            base = "".join(kept)
            namesakes = by_stem.get(base, {})
            photos = [other for other in namesakes.get(folder, ()) if other != key]
            if marks[folder] and not photos:
                unmarked = [place for place in namesakes if set(marks[folder]) - set(place)]
                if unmarked:
                    photos = namesakes[max(unmarked, key=lambda place: len({*place} & {*folder}))]
            if photos:
                kinds[marks[folder], name.replace(base, "", 1)].append((key, photos[0]))
                break
    return kinds


def _accompanies(own_file: Opener, photo_file: Opener) -> bool:
    try:
        own, photo = load(own_file), load(photo_file)
    except UNREADABLE:  # which decoding will name
        return False
    own_edges, photo_edges = (
        (image[:, 1:] != image[:, :-1]).any(axis=2).mean() for image in (own, photo)
    )
    if own_edges < min(1 - FLAT, photo_edges / 2):
        return True
    difference = np.abs(resize(own, 8).astype(float) - resize(photo, 8)).mean()
    return own.size <= photo.size / 2 and bool(difference < 8)
