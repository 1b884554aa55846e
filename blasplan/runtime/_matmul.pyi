from collections.abc import Sequence

from ._driver import Driver
from ._launch import Launchable

_Attributes = Sequence[tuple[int, int, int]]

class Descriptors:
    def __init__(
        self,
        driver: Driver,
        compute_type: int,
        scale_type: int,
        attributes: _Attributes,
        layouts: Sequence[tuple[int, int, int, int, _Attributes]],
    ) -> None: ...
    @property
    def handles(self) -> list[int]: ...
    def workspace_for(self, algorithm: bytes) -> int | None: ...

class Matmul(Launchable):
    def __init__(
        self,
        descriptors: Descriptors,
        algorithm: bytes,
        addresses: Sequence[tuple[int, ...]],
        workspace_size: int,
        most: int | None,
        host_alpha: bool,
        host_beta: bool,
    ) -> None: ...
