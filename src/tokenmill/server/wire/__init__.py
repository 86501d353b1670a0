"""The formats that more than one protocol speaks.

Most are OpenAI's, which the others have borrowed: its sampling fields, its messages, its chat reply and its `usage`.
"""
