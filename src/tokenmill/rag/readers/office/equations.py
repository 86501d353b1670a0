"""Writes an equation of Word or PowerPoint on one line, as in (a+b)/2."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from tokenmill.rag.readers.inline import Run, bracketed, fraction, join_runs
from tokenmill.rag.readers.office.package import is_on, value_of


def equation_text(equation: Element | None) -> str:
    return "" if equation is None else join_runs(_runs(equation))


def _runs(parent: Element) -> Iterator[Run]:
    children = [child for child in parent if not child.tag.endswith("Pr") and child.tag not in ("del", "moveFrom")]
    last = ""
    for element, following in zip(children, [*children[1:], None], strict=False):
        runs = list(_element_runs(element))
        if element.tag == "f":
            # "2" before "1/2" must not become "21/2", nor "1/2" before "x" become "1/2x".
            is_factor = following is not None and "".join(following.itertext()).strip()[:1].isalnum()
            text = f"({runs[0].text})" if is_factor else runs[0].text
            runs = [Run(" " + text if last[-1:].isalnum() else text)]
        last = runs[-1].text if runs else last
        yield from runs


def _element_runs(element: Element) -> Iterator[Run]:
    def part(name: str) -> str:
        return equation_text(element.find(name))

    def each(name: str, parent: Element = element) -> list[str]:
        return [equation_text(child) for child in parent.iterfind(name)]

    def character(name: str, default: str) -> str:
        return value_of(element, f"{element.tag}Pr/{name}", default)

    match element.tag:
        case "t":
            yield Run(element.text or "")
        case "f" if character("type", "bar") == "noBar":
            yield Run(f"{part('num')}; {part('den')}")
        case "f":
            yield Run(fraction(part("num"), part("den")))
        case "sSup" | "sSub" | "sSubSup":
            yield from (Run(part("e")), Run(part("sub"), "sub"), Run(part("sup"), "super"))
        case "sPre":
            yield from (Run(part("sub"), "sub"), Run(part("sup"), "super"), Run(part("e")))
        case "limLow" | "limUpp":
            yield from (Run(part("e")), Run(part("lim"), "sub" if element.tag == "limLow" else "super"))
        case "nary":
            limits = Run(part("sub"), "sub"), Run(part("sup"), "super")
            yield from (Run(character("chr", "∫")), *limits, Run(f" {part('e')}"))
        case "rad":
            base, degree = bracketed(part("e")), part("deg")
            yield Run(f"{base}^(1/{degree})" if degree else f"√{base}")
        case "d":
            yield Run(character("begChr", "(") + character("sepChr", "|").join(each("e")) + character("endChr", ")"))
        case "func":
            yield Run(f"{part('fName')} {part('e')}")
        case "acc" | "bar":
            yield Run(bracketed(part("e")) + character("chr", "\u0302" if element.tag == "acc" else "\u0305"))
        case "m":
            yield Run("; ".join(", ".join(each("e", row)) for row in element.iterfind("mr")))
        case "eqArr":
            yield Run("; ".join(each("e")))
        case "oMathPara":
            yield Run("\n".join(each("oMath")))
        case "phant" if not is_on(character("show", "on")):
            pass
        case _:
            yield from _runs(element)
