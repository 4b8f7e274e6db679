"""The base of the operators that differentiate a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.arrays.dtypes import DType
from tilewright.catalog.arguments.elements import signature_of
from tilewright.lang.digest import digest_of
from tilewright.lang.keys import Opaque
from tilewright.lang.parameters import Fixed
from tilewright.ops.functions import changed_error
from tilewright.ops.operator import Operator, S


class Differentiating(Operator[S]):
    """An operator whose `vjp` differentiates the user's function."""

    differentiates_functions = True
    _digest: str | None = None

    def require_same_trace(self, function: Fixed, inputs: tuple[DType | None, ...]) -> None:
        """Calls `require_same_code` for a function of elements."""
        self.require_same_code(lambda: signature_of(Fixed(function.value, None), inputs).code)

    def require_same_code(self, trace: Callable[[], Sequence[Any]]) -> None:
        """Both passes call this. A function that has no key is known by its code, which must stay as it was."""
        if type(self.key) is Opaque:
            digest = digest_of(*trace())
            self._digest = self._digest or digest
            if digest != self._digest:
                raise changed_error(self.function_name)
