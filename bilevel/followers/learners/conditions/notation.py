"""Write the learners' formulas once, in Unicode, and derive their LaTeX."""

import re

from bilevel.expressions.printing.formula import Formula

_SYMBOLS = {
    "Σᵢ": r"\textstyle\sum_i ",
    "Σⱼ": r"\textstyle\sum_j ",
    "Σₖ": r"\textstyle\sum_k ",
    "α": r"\alpha ",
    "γ": r"\gamma ",
    "ξ": r"\xi ",
    "λ": r"\lambda ",
    "σ": r"\sigma ",
    "μ": r"\mu ",
    "ν": r"\nu ",
    "τ": r"\tau ",
    "φ": r"\varphi ",
    "Φ": r"\Phi ",
    "η": r"\eta ",
    "ℓ": r"\ell ",
    "½": r"\tfrac12 ",
    "·": r"\cdot ",
    "‖": r"\|",
    "≥": r"\ge ",
    "ᵢₖ": "_{ik}",
    "ᵢ": "_i",
    "ⱼ": "_j",
    "ₖ": "_k",
    "₀": "_0",
    "₁": "_1",
    "²": "^2",
    "⁺": "^+",
    "⁻": "^-",
    ",  ": r",\quad ",
}
_PATTERN = re.compile("|".join(map(re.escape, _SYMBOLS)))


def formula(text: str, *, weighted: bool = True, intercept: bool = True) -> Formula:
    """Return a line for readers, without the weights sᵢ or the intercept b if the learner has none."""
    if not weighted:
        text = text.replace("Σᵢ sᵢ)", "n)").replace("(n)", "n").replace("sᵢ ", "").replace(" sᵢ", "")
    if not intercept:
        text = re.sub(r" \+ b₀?ₖ?", "", text)
    latex = re.sub(
        r"[a-z]{3,}(?: [a-z]{2,})*", lambda words: rf"\mathrm{{{words[0]}}}\,".replace(" ", "~"), text
    )
    latex = re.sub(r"₀ₖ", "_{0k}", latex)
    return Formula(text, _PATTERN.sub(lambda symbol: _SYMBOLS[symbol[0]], latex))
