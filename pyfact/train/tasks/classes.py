"""The classes of labelled data, and the slips in it that would spoil a score."""

import re
from collections import Counter
from collections.abc import Sequence

from ..data.examples import CLASSES, Example, Splits, media_key
from ..media.folders import natural_order
from ..notes import note, some


def names_in(examples: Sequence[Example]) -> list[str]:
    return sorted(
        {name for example in examples for name in example.labels}, key=lambda name: (natural_order(name), name)
    )


def check_known(examples: Sequence[Example], classes: Sequence[str], owner: str) -> None:
    if unknown := sorted(set(names_in(examples)).difference(classes)):
        raise ValueError(f"the evaluation images have classes that {owner}: {some(unknown, 20)}")


def classes_of(data: Splits[Example], known: Sequence[str] = ()) -> list[str]:
    """Those that a head knows already keep their places."""
    # A rare label may have all its images among those that were held out by lot.
    found = names_in(data.train if data.kind == CLASSES and not data.numbered else data.all)
    classes = [*known, *(name for name in found if name not in set(known))]
    if len(classes) < (2 if data.kind == CLASSES else 1):
        raise ValueError(
            f"{data.source} has images of {len(classes)} class(es); give a folder with one sub-folder per class, or a "
            "table with several labels"
        )
    check_known(data.all, classes, "the training images lack")
    return classes


def _spelling(name: str) -> str:
    return re.sub(r"\.0+$", "", name.casefold())


def note_slips(data: Splits[Example], classes: Sequence[str]) -> None:
    spellings = Counter(map(_spelling, classes))
    if alike := [repr(name) for name in classes if spellings[_spelling(name)] > 1]:
        note(f"these are separate classes, though they look alike: {some(alike, 10)}")
    if data.kind != CLASSES and (listed := [repr(name) for name in classes if "," in name]):
        note(f"labels are separated by ; or |, so each of these is one label: {some(listed)}")
    if data.kind == CLASSES and (listed := [repr(name) for name in classes if re.search("[;|]", name)]):
        note(f"each of these is one class, since only a column named labels holds several: {some(listed)}")
    if untrained := sorted(set(classes).difference(names_in(data.train))):
        note(f"no training image has the class(es) {some(untrained)}")
    if unscored := sorted(set(names_in(data.train)).difference(names_in(data.held_out))):
        note(f"no held-out image has the class(es) {some(unscored)}, so they are not scored")
    labels = {media_key(example.media): example.label for example in data.all}
    if clashes := [example.place for example in data.all if labels[media_key(example.media)] != example.label]:
        note(f"{clashes[0]}: a later row gives this file another label; one row with a labels column gives it several")
