"""--link and the forecast, measured. Each function yields figures by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tfrig.api.scratch import Scratch
from tfrig.common.errors import TfrigError
from tfrig.common.link import parse_link
from tfrig.findings.forecast import NoForecast, forecast
from tfrig.findings.view import View
from tfrig.runs.explain import Explained
from tfrig.studies.bench import results as names
from tfrig.studies.bench.contenders import CONTENDERS, MIRRORED, OWN_ASYNC, STOCK, Contender
from tfrig.studies.bench.costs import Figures
from tfrig.studies.bench.track import SCRIPTS, Track, finish, measured
from tfrig.studies.study import Study

#: Rates are measured where one connection's window is no limit.
RATE_LINKS, DELAY_LINKS = ("50mbit", "1gbit,0.5ms", "2gbit"), ("1gbit,0.5ms", "100mbit,10ms", "50mbit,100ms")
FORECAST_LINK = "1gbit"
#: Tried in turn, since on a fast machine or with little data a run is too short for a forecast.
FORECAST_EPOCHS = (3, 12, 48)
#: Trains for these many epochs over this link. Returns its examples/s, and its run.
Way = Callable[[float, str | None], tuple[float, Explained]]


def shaping(scratch: Scratch) -> Figures:
    """As a plain TCP client sees it, against what was asked for."""
    for text in dict.fromkeys([*RATE_LINKS, *DELAY_LINKS]):
        seen = measured(scratch.cluster().run(SCRIPTS / "link.py", on="workers", profile=False, link=text))
        link = parse_link(text)
        if text in RATE_LINKS:
            yield names.LINK_RATE.format(text), 100 * seen["bytes_per_second"] / link.bytes_per_second
        if text in DELAY_LINKS:
            yield names.LINK_DELAY.format(text), 1000 * (seen["delay_seconds"] - link.delay_seconds)


def delayed(study: Study, scratch: Scratch) -> Figures:
    result, _ = finish(scratch.cluster().train(model="cnn", data=study.mnist, epochs=4, link="2gbit,20ms"))
    yield names.DELAYED, result.examples_per_second or 0


def forecasts(study: Study, scratch: Scratch, track: Track) -> Figures:
    """A run's forecast, against the same run over that link. Scripts time themselves."""

    def train(epochs: float, link: str | None) -> tuple[float, Explained]:
        run = finish(scratch.cluster().train(data=study.mnist, epochs=epochs, local_steps=1, link=link))
        return run[0].examples_per_second or 0, run

    def script(peer: Contender, epochs: float, link: str | None) -> tuple[float, Explained]:
        # A call of many steps would outlast the traces in which steps are counted.
        return track.rate(replace(peer, steps_per_call=(1,)), epochs, True, link)

    ways: dict[str, Way] = {OWN_ASYNC: train}
    for peer in CONTENDERS:
        if peer.model == "mlp" and peer.name in (STOCK, MIRRORED):
            ways[peer.name] = partial(script, peer)
    for name, way in ways.items():
        yield names.FORECAST.format(name), forecast_over_measured(name, way)


def forecast_over_measured(name: str, way: Way) -> float:
    for epochs in FORECAST_EPOCHS:
        free, run = way(epochs, None)
        try:
            (speed,) = forecast(View(*run), (parse_link(FORECAST_LINK).bits_per_second,))
        except NoForecast as reason:
            problem = f"{name} got no forecast in {epochs} epochs: {reason}. See run {run[0].id}."
        else:
            return speed.ratio * free / way(epochs, FORECAST_LINK)[0]
    raise TfrigError(problem)
