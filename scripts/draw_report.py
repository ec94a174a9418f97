"""Draws the README's picture of an estimate: python -m scripts.draw_report"""

import io
import subprocess
import sys
from pathlib import Path

from rich.console import Console

ROOT = Path(__file__).resolve().parent.parent
ARGUMENTS = ["inspect", "python/examples/slow_kernel.py:slow", "--gpu", "H100"]
# rich's own template would fetch a font.
_TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: monospace; font-size: {char_height}px }}
.{unique_id}-title {{ font-family: monospace; font-size: 18px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def main() -> None:
    output = subprocess.check_output([sys.executable, "-m", "tirx_cuda", *ARGUMENTS], cwd=ROOT, text=True)
    report = output[output.index("Estimate for") : output.index("Estimated cost")].strip()
    console = Console(record=True, file=io.StringIO(), width=max(map(len, report.splitlines())))
    console.print(report, markup=False, highlight=False)
    title = " ".join(["tirx-cuda", *ARGUMENTS])
    console.save_svg(str(ROOT / "docs" / "report.svg"), title=title, code_format=_TEMPLATE)


if __name__ == "__main__":
    main()
