"""Writes a web page's equation on one line, as in (a+b)/2."""

from selectolax.lexbor import LexborNode

from tokenmill.rag.readers.inline import Run, bracketed, fraction, join_runs

_INVISIBLE_OPERATORS = dict.fromkeys(range(0x2061, 0x2065))


def mathml_text(node: LexborNode) -> str:
    return join_runs(_runs(node)).translate(_INVISIBLE_OPERATORS)


def _runs(node: LexborNode) -> list[Run]:
    children = [child for child in node.iter() if child.is_element_node]
    if node.tag in ("annotation", "annotation-xml", "mphantom"):
        return []
    if not children:
        return [Run(node.text(strip=True))]
    if node.tag not in ("mfrac", "mroot", "msqrt", "mtable", "mtr", "mfenced") and not _is_scripted(node):
        runs: list[Run] = []
        for child in children:
            # "2" before "1/2" must not become "21/2".
            is_apart = child.tag == "mfrac" and runs and runs[-1].text[-1:].isalnum()
            runs += [Run(" " if is_apart else ""), *_runs(child)]
        return runs
    match node.tag, [mathml_text(child) for child in children]:
        case "mfrac", [above, below]:
            return [Run(fraction(above, below))]
        case "msqrt", parts:
            return [Run(f"√{bracketed(''.join(parts))}")]
        case "mroot", [base, degree]:
            return [Run(f"{bracketed(base)}^(1/{degree})")]
        case "msup" | "mover", [base, above]:
            return [Run(bracketed(base)), Run(above, "super")]
        case "msub" | "munder", [base, below]:
            return [Run(bracketed(base)), Run(below, "sub")]
        case "msubsup" | "munderover", [base, below, above]:
            return [Run(bracketed(base)), Run(below, "sub"), Run(above, "super")]
        case "mtable", rows:
            return [Run("; ".join(rows))]
        case "mfenced", parts:
            return [Run(f"({', '.join(parts)})")]
        case _, parts:
            return [Run(", ".join(parts))]
    return []


def _is_scripted(node: LexborNode) -> bool:
    return node.tag in ("msup", "mover", "msub", "munder", "msubsup", "munderover")
