"""Call a loss or an advantage with those of the offered inputs that its parameters name."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from rlhf.errors import RLHFError, did_you_mean, is_out_of_memory
from rlhf.images.marks import for_users_code
from rlhf.user_code.loading import user_traceback
from rlhf.user_code.signatures import Signature, name_of
from rlhf.values import canonical


class FunctionByName:
    """A function whose parameters are filled by name. Making it validates the signature.

    Attributes:
        title: Starts a message about it, as in "The loss my_loss".
        parameters: Those that it names, without any that a `partial` has fixed.
        inputs: The offered names that it gets.
    """

    def __init__(
        self,
        role: str,
        function: Any,
        offered: Collection[str],
        on_request: Collection[str],
        needed: Sequence[str],
        columns: Collection[str] = (),
        may_get_more: bool = False,
    ) -> None:
        """`role` is what it is, such as "loss". It must take one of the `needed` names, if any.

        The names `on_request` change what the run computes, so `**kwargs` gets none of those.
        It can also take the data's `columns`. If it `may_get_more`, other names are checked later.
        """
        if not callable(function):
            raise RLHFError(f"The {role} has to be a function, and {function!r:.80} is none.")
        self.title = f"The {role} {name_of(function)}"
        try:
            # A torch module passes its arguments on to `forward`.
            self._signature = signature = Signature(getattr(function, "forward", function))
        except ValueError:
            raise RLHFError(f"{self.title} has no signature. Wrap it in a function.") from None
        self._function, self.parameters = function, signature.parameters
        known = [*offered, *on_request]
        self._known, self._columns = known, list(columns)
        if not may_get_more:
            self._require_parameters(columns)
        self.inputs = {name for name in known if name in self.parameters}
        if signature.takes_kwargs:
            self.inputs |= set(offered) - signature.fixed
        if needed and self.inputs.isdisjoint(needed):
            raise RLHFError(
                f"{self.title} needs a parameter {needed[0]!r}. It can take: {', '.join(known)}."
            )

    def __call__(self, values: Mapping[str, Any], row: Mapping[str, Any] | None = None) -> Any:
        """Call it with its inputs among `values` and `row`. An exception becomes an `RLHFError`."""
        arguments = {name: x for name, x in values.items() if name in self.inputs}
        if row is not None:
            arguments |= for_users_code(self._columns_of(row))
        return self.blaming(self._signature.bind(self._function, arguments))

    def blaming(self, call: Callable[[], Any]) -> Any:
        """The result of `call`. What it raises is reported as this function's fault."""
        try:
            return call()
        except RLHFError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise RLHFError(f"{self.title} raised:\n{user_traceback(error)}") from None

    def _columns_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Copies of those that it takes. A required one that only other rows have is None."""
        self._require_parameters([*self._columns, *row])
        signature = self._signature
        found = {**dict.fromkeys(signature.required), **row}
        found |= {canonical(name): value for name, value in row.items()}
        return {
            name: copy.deepcopy(value)
            for name, value in found.items()
            if name not in self._known
            and name not in signature.fixed
            and (signature.takes_kwargs or name in self.parameters)
        }

    def _require_parameters(self, columns: Collection[str]) -> None:
        known = [*self._known, *sorted(set(map(canonical, columns)))]
        for name in self._signature.required:
            if name not in known and name not in columns:
                raise RLHFError(
                    f"{self.title} takes {name!r}, which is unknown.{did_you_mean(name, known)} "
                    f"It can take: {', '.join(known)}."
                )
