"""What the names of columns and channels say: a unit, a flow, a register, or a meter's name."""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import lru_cache

from covey.core.energy.meters import UNITS
from covey.energy.meters.channel import Flow

OTHER_UNITS = r"[km]?va(?:rh?|h)?|therms?|m3|ccf"
UNIT = re.compile(rf"(?<![a-z0-9])([kmg]?wh|[kmg]w|{OTHER_UNITS})(?![a-z0-9])|[(\[_](w)(?:[)\]]|$)")
SPELLED_UNITS = {
    r"兆瓦时|megawatt[ -]?hours?": "mwh",
    r"千瓦时|kilowatt[ -]?hours?|\(度\)|^度$|(?<=单位:)度|kw[·.* ]h\b": "kwh",
    r"瓦时|watt[ -]?hours?": "wh",
    r"兆瓦|megawatts?": "mw",
    r"千瓦|kilowatts?": "kw",
    r"^w$|\bwatts?\b": "(w)",
}
FLOWS: dict[Flow, str] = {
    "other": r"reactive|apparent|voltage|无功|电压|电流",
    "net": r"\bnet\b(?! (?:generation|export))|净",
    "export": r"(?:net|surplus) generation|export\w*|feed ?in|received|returned|to grid|"
    r"einspeis\w*|inject\w*|terug\w*|"
    r"反向|上网|\b2 8 \d",
    "generation": r"generat\w*|produc\w*|\bpv\b|solar|erzeug\w*|发电|光伏",
    "import": r"import\w*|delivered|from grid|\w*bezug|afname|正向|下网|\b1 8 \d",
    "consumption": r"consum\w*|consomm\w*|usage|\bload\b|demand|\w*verbrauch|verbruik|用电|负荷",
}
# AEMO's and Ausgrid's. Only channels have such names: B1 could as well be a building.
CODES: dict[Flow, str] = {
    "import": r"e\d",
    "export": r"b\d",
    "other": r"[qkv]\d",
    "generation": "gg",
    "consumption": "gc|cl",
}
REGISTER = r"cumul\w*|register|z(?:ä|ae)hlerstand|meterstand|odometer|示数|示值|表码|底度|累计"
MAYBE_REGISTER = r"\b(?:read(?:ing)?s?|total|index|counter|state)\b|读数"
QUANTITY = (
    r"\b(?:values?|val|energy|energie|power|quantity|amount|volume|wert|leistung|valeur)\b|"
    r"电量|电能|功率|有功|数值"
)
FILLER = (
    r"\b(?:active|grid|interval|per|half|hour(?:ly)?|hh|in|of|electric(?:ity|al)?|general|supply|"
    r"controlled|gross|average|avg|mean|(?:off ?)?peak|shoulder|day|night|t[1-4]|meter(?:ed)?$|"
    r"^meter(?= *$))\b|总|量"
)
NOT_A_READING = re.compile(
    r"\b(?:cost|price|rate|tariff|charge|temp(?:erature)?|humidity|volts?|amps?|frequency|"
    r"quality|flag|status|estimated?|postcode|zip|capacity|lat(?:itude)?|lon(?:gitude)?|year|"
    r"month|weekday|duration|length|minutes?|factor|multiplier|serial|unnamed|level|co2|notes?)\b|"
    r"^(?:day|hour|row|no|index)$|[$€£¥]|电费|电价|温度|序号|倍率|容量"
)
START, END = r"\b(?:start\w*|begin\w*|from|von)\b|开始|起始", r"\b(?:end\w*|to|bis|he)\b|结束|截止"


@dataclass(frozen=True)
class Meaning:
    unit: str | None
    flow: Flow | None
    register: bool | None  # None if only the values can tell
    measured: bool  # whether any word says that this is a reading
    rest: str  # the words that are none of these, such as a meter's name


@lru_cache(maxsize=1 << 16)
def words(name: str) -> str:
    """`IntervalEnd_kWh` is `interval end kwh`."""
    name = unicodedata.normalize("NFKC", name)
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z]|k[WV])|(?<=[a-z])(?=Wh)(?<![kmg])", " ", name)
    return re.sub(r"(?:[^\w$€£¥]|_)+", " ", spaced.casefold()).strip()


@lru_cache(maxsize=1 << 16)
def unit_in(name: str) -> str | None:
    text = unicodedata.normalize("NFKC", name).strip()
    text = re.sub(r"(?<=[a-z]{2})(?=[kKM]?Wh?$|[KM]wh?$)", "_", text).casefold()
    if re.search(r"/ ?[km]?wh|per.[km]?wh", text):  # a price
        return None
    for pattern, unit in SPELLED_UNITS.items():
        text = re.sub(pattern, f" {unit} ", text)
    if not (found := UNIT.search(text)) or "万" in name:
        return None
    return next((unit for unit in UNITS if unit.casefold() == (found[1] or found[2])), found[1])


def with_whole_units(names: list[str]) -> list[str]:
    """Tools that turn names into words make `K Wh` or `k_wh` of kWh.

    Beside `home_j_wh`, though, `home_k_wh` is in Wh.
    """
    split = re.compile(r"(?i)(?<![^\W_])([km])[ _](w)[ _]?(h?)(?![^\W_])")
    if not any(map(split.search, names)):
        return names
    if any(unit_in(name) in ("W", "Wh") and not split.search(name) for name in names):
        return names
    return [split.sub(r"\1\2\3", name) for name in names]


def unit_in_title(text: str) -> str | None:
    """Only where it is given as the unit, and not as in "5 kW system"."""
    pattern = r"(?i)(?:units?|uom|einheit|单位|\bin)\W{1,4}(\w+)|[(\[（](\w+)[)\]）]"
    units = {unit_in(given or bracketed) for given, bracketed in re.findall(pattern, text)} - {None}
    return units.pop() if len(units) == 1 else None


@lru_cache(maxsize=1 << 16)
def meaning(name: str) -> Meaning:
    text, unit = words(name), unit_in(name)
    flow = next((flow for flow, pattern in FLOWS.items() if re.search(pattern, text)), None)
    known = "|".join([*FLOWS.values(), REGISTER, MAYBE_REGISTER, QUANTITY])
    rest, count = re.subn(rf"{known}|\b(?:[kmg]?wh?|{OTHER_UNITS})\b", " ", text)
    maybe = None if re.search(MAYBE_REGISTER, text) else False
    register = True if re.search(REGISTER, text) else maybe
    rest = " ".join(re.sub(FILLER, " ", rest.strip()).split())
    return Meaning(unit, flow, register, bool(count or unit), rest)


@lru_cache(maxsize=1 << 16)
def channel_meaning(name: str) -> Meaning:
    said = meaning(name)
    flows = (flow for flow, code in CODES.items() if re.fullmatch(code, said.rest))
    if flow := next(flows, None):
        return replace(said, flow=said.flow or flow, measured=True, rest="")
    return said


def meter_in(name: str) -> str:
    """A wide table's column, less the unit and the flow at its end."""
    ending = r"[\s_.:-]*[(\[（][^()\[\]（）]*[)\]）]$|[\s_.:-]+[^\W_]+$"
    while (found := re.search(ending, name)) and found.start():
        said = meaning(found[0])
        if not said.measured or (said.rest and not said.unit):
            break
        name = name[: found.start()]
    return name
