"""What the forms call each figure. Their errors use the same words."""

from collections.abc import Mapping

FIGURES: Mapping[str, str] = {
    "speed:gmacs_per_s": "GMAC/s",
    "speed:gb_per_s": "GB/s",
    "speed:call_us": "µs a call",
    "cpu:gmacs_per_s": "CPU, GMAC/s",
    "cpu:gb_per_s": "CPU, GB/s",
    "cpu:call_us": "CPU, µs a call",
    "device:cpu_times_host": "Or: times this host",
    "transfers:gb_per_s": "Transfers, GB/s",
    "transfers:call_us": "Transfers, µs each",
    "clock:mhz": "Its clock, in MHz",
    "goal:min_sqnr_db": "Least SQNR, dB",
    "goal:max_kl": "Greatest KL",
    "goal:max_top1_drop": "Top-1 drop, points",
    "goal:max_metric_drop": "Drop in your metric",
    "goal:seconds": "Time allowed, s",
    "goal:max_pte_bytes": "Size, bytes",
    "goal:max_sram_bytes": "SRAM, bytes",
    "goal:max_delegates": "Delegates",
}
"""By the name of the field, which is the part of the form and then the schema's key."""
