"""Draws the gallery's pictures. Run it from the repository's root: python docs/pictures/make.py"""

import re
from pathlib import Path

import matplotlib

matplotlib.use("agg")
matplotlib.rcParams["savefig.dpi"] = 80

page = Path("docs/gallery.md").read_text("utf-8")
code = "".join(re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
exec(re.sub(r'"(\w+\.(?:svg|png))"', r'"docs/pictures/\1"', code), {})
