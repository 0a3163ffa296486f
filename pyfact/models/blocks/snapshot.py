"""All that describing a block can read of its modules, in a form that one comparison tells from any later state.

The comparison of dicts and lists runs in C, and takes an entry that is still the same object for equal.
"""

from collections.abc import Iterable

from torch import Tensor, nn

from ...compat.modules import BUFFERS, CHILDREN, HOOK_TABLES, PARAMETERS

# Their objects hold settings or parts of a weight. Any other object, such as a config, counts only by its identity.
_LOOKED_INTO = ("pyfact", "bitsandbytes", "torchao")
_READ = ("training", PARAMETERS, BUFFERS, CHILDREN, *HOOK_TABLES)
_UNREAD = frozenset(vars(nn.Module())).difference(_READ)  # every module's records of its state_dict and the like
_EMPTY: dict = {}
_PLAIN = (bool, int, float, str, type(None))


class _Same:
    """Equal to the object that it was made of, and to no other, whatever that one's own `==` does."""

    __slots__ = ("own",)

    def __init__(self, own: object) -> None:
        self.own = own

    def __eq__(self, other: object) -> bool:
        return other is self.own


class _SameTensor:
    __slots__ = ("attributes", "device", "dtype", "own", "requires_grad", "shape")

    def __init__(self, own: Tensor, attributes: object) -> None:
        self.own = own
        self.attributes = attributes
        self.requires_grad = own.requires_grad
        self.dtype = own.dtype
        self.shape = own.shape
        self.device = own.device

    def __eq__(self, other: object) -> bool:
        own = self.own
        return (
            other is own
            and own.requires_grad is self.requires_grad
            and own.dtype is self.dtype
            and own.shape == self.shape
            and own.device == self.device
            and (self.attributes is None or self.attributes == own.__dict__)
        )


class TableCopies:
    def __init__(self, modules: Iterable[nn.Module], tables: Iterable[dict] = ()) -> None:
        """It covers the modules' children and factors too. `tables` are further dicts to watch."""
        self.tensors: set[int] = set()  # the ids of all that it covers
        self.objects: list[object] = []
        self.live: list[dict] = []
        self.noted: list[object] = []
        self.seen: set[int] = set()
        for module in modules:
            self._cover(module)
        for table in tables:
            self._watch(table)
        self.classes = list(map(type, self.objects))

    def _watch(self, table: dict) -> None:
        noted = {key: entry if key in _UNREAD else self._noted(entry) for key, entry in table.items()}
        self.live.append(table)
        self.noted.append(noted)

    def _cover(self, owner: object) -> None:
        if id(owner) not in self.seen:
            self.seen.add(id(owner))
            self.objects.append(owner)
            self._watch(vars(owner))

    def _noted(self, value: object) -> object:
        if isinstance(value, Tensor):
            self.tensors.add(id(value))
            is_plain = type(value) in (Tensor, nn.Parameter)
            return _SameTensor(value, None if is_plain else self._noted(vars(value)))
        if isinstance(value, dict):
            return {key: self._noted(entry) for key, entry in value.items()} or _EMPTY
        if isinstance(value, list | tuple):
            entries = [self._noted(entry) for entry in value]
            return entries if isinstance(value, list) else tuple(entries)
        if isinstance(value, set):
            return set(value)
        is_ours = type(value).__module__.partition(".")[0] in _LOOKED_INTO and hasattr(value, "__dict__")
        if isinstance(value, nn.Module) or is_ours:
            self._cover(value)
        has_own_equality = type(value).__eq__ is not object.__eq__ and not isinstance(value, _PLAIN)
        return _Same(value) if has_own_equality else value

    def holds(self) -> bool:
        try:
            return self.noted == self.live and self.classes == list(map(type, self.objects))
        except (RuntimeError, ValueError):  # a number has become an array, which will not say whether it is equal
            return False
