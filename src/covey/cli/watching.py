"""How `simulate`, `serve` and `join` are watched, and what they say on Ctrl-C."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from covey.core.errors import UserError
from covey.report.listeners import Listener, Relay, TensorBoard
from covey.report.terminal import READING, Terminal
from covey.runtime.run_folder import CHECKPOINT


@contextmanager
def stopping(terminal: Terminal, advice: Callable[[], str]) -> Iterator[None]:
    try:
        with terminal:
            yield
    except KeyboardInterrupt:
        terminal.inform(f"Stopped. {advice()}")
        raise


@contextmanager
def watching(out: Path, tensorboard: Path | None, live: int | None) -> Iterator[Relay]:
    def advice() -> str:
        if (out / CHECKPOINT).exists():
            return f"The finished rounds are in {out}. Run the same command again to resume."
        return "No round had ended. Run the same command again to start."

    with ExitStack() as stack:
        listeners: list[Listener] = []
        if tensorboard:
            if tensorboard.resolve().is_relative_to(out.resolve()):
                raise UserError("Give --tensorboard a folder outside the run's.")
            listeners.append(stack.enter_context(closing(TensorBoard(tensorboard))))
        relay = Relay(terminal := Terminal(READING), listeners)
        if live is not None:
            from covey.report.live import LivePage

            page = stack.enter_context(closing(LivePage(live, relay)))
            terminal.inform(f"The run is shown at {page.address}")
        with stopping(terminal, advice):
            yield relay
