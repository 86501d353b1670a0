"""The fixed texts of Harmony, the format in which gpt-oss answers.

An answer is a series of messages. Each has a header that names its channel and, for a call, its recipient. Reasoning
goes to the analysis channel, a remark before a call to the commentary channel, and the answer itself to the final one.
"""

import re

from tokenmill.text.structure.tools import NAME

CHANNEL, BODY, END, CONSTRAIN = "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>"
NEXT_MESSAGE = "<|start|>assistant"
ANALYSIS, COMMENTARY, FINAL = (f"{CHANNEL}{name}{BODY}" for name in ("analysis", "commentary", "final"))
FINAL_IN_JSON = f"{CHANNEL}final {CONSTRAIN}json{BODY}"

# The recipient may also come before the channel, as it does in the published chat template.
RECIPIENT = " to=functions."
AFTER_RECIPIENT = tuple(f"{CHANNEL}commentary{kind}{BODY}" for kind in (f" {CONSTRAIN}json", " json", ""))
CALLED_FUNCTION = re.compile(f"{re.escape(RECIPIENT)}({NAME.pattern})")

TEXTS = (CHANNEL, BODY, END, CONSTRAIN, NEXT_MESSAGE)
