"""The devices of the homes that one machine speaks for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from covey.core.energy.devices import Battery, DeviceFile, Devices
from covey.core.energy.dispatch import Dispatch
from covey.core.errors import UserError, listing, suggest
from covey.core.toml import read_toml
from covey.core.wire import Array
from covey.data.text import Notice, tidy
from covey.energy.dispatch.devices import UNUSABLE, Device, generation, store_of
from covey.energy.dispatch.stores import Stores
from covey.energy.dispatch.terms import Day
from covey.energy.readings import Readings

ASSUMED = Battery()
ASSUMPTION = (
    "The job gives no devices, so a home that lists none is assumed to have a battery of "
    f"{ASSUMED.kwh:g} kWh and {ASSUMED.kw:g} kW, half full, that returns {ASSUMED.efficiency:.0%} "
    "of its charge. Describe the real ones under [dispatch.battery], or in dispatch.devices."
)


def devices_of(
    settings: Dispatch, path: Path | None, meters: Sequence[str], notice: Notice
) -> list[Devices]:
    """Each meter's: its own in the file, or else the file's for all, or else the job's."""
    if path is None and settings.assumes:
        notice(ASSUMPTION)
        return [Devices(battery=(ASSUMED,))] * len(meters)
    given = _read(path) if path else DeviceFile()
    homes = {tidy(meter): own for meter, own in given.homes.items()}
    if strangers := sorted(homes.keys() - set(map(tidy, meters))):
        hint = suggest(strangers[0], meters) or f" The meters are {listing(meters)}."
        raise UserError(f"{path} lists {listing(strangers)}, with no readings.{hint}", UNUSABLE)
    others = given if given.model_fields_set - {"homes"} else settings
    return [homes.get(tidy(meter), others) for meter in meters]


def _read(path: Path) -> DeviceFile:
    try:
        return DeviceFile.model_validate(read_toml(path))
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(step for step in fault["loc"] if isinstance(step, str))
        unknown = fault["type"] == "extra_forbidden"
        why = "is not a setting" if unknown else f"is wrong: {fault['msg']}"
        raise UserError(f"{path}: {key} {why}.".replace("Value error, ", ""), UNUSABLE) from None


class Fleet:
    """One day's devices, meter after meter. A meter with no load to expect takes no part."""

    def __init__(
        self, day: Day, settings: Dispatch, readings: Readings, devices: Sequence[Devices]
    ) -> None:
        load = day.expected(readings)
        self.day, self.active, self.load = day, ~np.isnan(load[:, 0]), np.nan_to_num(load)
        # Homes often have the same devices, so each distinct one is built once.
        distinct: dict[Device, int] = {ASSUMED: 0}
        built, kinds = [store_of(ASSUMED, day.horizon, settings)], []
        self.names: list[str] = []
        counts = np.zeros(len(load), int)
        for meter in np.flatnonzero(self.active).tolist():
            for name, device in devices[meter].listed():
                try:
                    if distinct.setdefault(device, len(built)) == len(built):
                        built.append(store_of(device, day.horizon, settings))
                except UserError as error:
                    text = f"The {name} of {readings.meters[meter]!r} cannot be planned: {error}"
                    raise UserError(text, UNUSABLE) from None
                kinds.append(distinct[device])
                self.names.append(name)
                counts[meter] += 1
            for panels in devices[meter].pv:
                self.load[meter] -= generation(panels, day.horizon, settings)
        self._distinct, self._kinds = Stores.joined(built), np.array(kinds, int)
        self.starts = np.concatenate([[0], np.cumsum(counts)]).tolist()  # of each meter's devices

    def owned(self, meters: Sequence[int]) -> list[int]:
        return [i for meter in meters for i in range(self.starts[meter], self.starts[meter + 1])]

    def stores(self, devices: Array) -> Stores:
        return self._distinct.take(self._kinds[devices])
