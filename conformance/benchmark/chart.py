"""The ratios as an SVG bar chart."""

from html import escape


def chart(ratios: dict[str, float], peer: str) -> str:
    left, scale, row = 190, 440 / max(ratios.values()), 20
    height = row * len(ratios) + 34
    shapes = [
        f'<rect width="700" height="{height}" fill="white"/><text x="{left}" y="16">times the speed of {peer}</text>'
    ]
    for y, (label, ratio) in zip(range(26, height, row), ratios.items(), strict=False):
        shapes.append(
            f'<text x="{left - 8}" y="{y + 12}" text-anchor="end">{escape(label)}</text>'
            f'<rect x="{left}" y="{y}" width="{ratio * scale:.0f}" height="15" fill="#3b75af"/>'
            f'<text x="{left + ratio * scale + 6:.0f}" y="{y + 12}">{ratio:.1f}</text>'
        )
    shapes.append(f'<path d="M{left + scale:.0f} 22V{height - 8}" stroke="black" stroke-dasharray="3"/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{height}" style="font: 12px sans-serif">'
    return "\n".join([head, *shapes, "</svg>\n"])
