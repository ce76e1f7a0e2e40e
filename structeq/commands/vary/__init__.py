"""`--vary`: comparing a pair at the sizes that its own code singles out, within ranges that the user gives."""

from structeq.commands.vary.ranges import checked_ranges as checked_ranges
from structeq.commands.vary.sweep import compare_over as compare_over
