"""The architectures that have an intrinsic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tirx_cuda.arch import ARCHS, DEFAULT_ARCH, Arch, parse_arch
from tirx_cuda.errors import RegistrationError

DEFAULT = parse_arch(DEFAULT_ARCH)

Archs = str | Sequence[str]


@dataclass(frozen=True)
class Requirement:
    """A target meets it by having any one of `choices`."""

    choices: tuple[Arch, ...]

    @staticmethod
    def parse(given: Archs) -> Requirement:
        names = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
        if not names:
            raise RegistrationError("arch is an empty list, so no target would have it; leave it out for all")
        choices = {parse_arch(name) for name in names}  # type: ignore[arg-type]
        return Requirement(
            tuple(sorted(choices, key=lambda arch: (not arch.suffix, arch.capability, arch.name)))
        )

    @property
    def name(self) -> str:
        return " or ".join(arch.name for arch in self.choices)

    def __str__(self) -> str:
        return self.name

    def is_met_by(self, arch: Arch) -> bool:
        return any(map(arch.has, self.choices))

    @property
    def example(self) -> Arch:
        """A target that meets it: the default one if that does, and one that we build for if any does."""
        return next(filter(self.is_met_by, (DEFAULT, *ARCHS.values())), self.choices[0])
