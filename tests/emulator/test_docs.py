"""The instruction page is fresh, and the manual's examples run."""

import re

from scripts.gen_emulator_instructions import PAGE, render


def test_the_instruction_page_is_fresh():
    assert PAGE.read_text() == render(), "run: python -m scripts.gen_emulator_instructions"


def test_the_manual_s_examples_run():
    examples = re.findall(r"```python\n(.*?)```", PAGE.with_name("emulator.md").read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
