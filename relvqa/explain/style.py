"""The colors and dimensions that all figures share. Lengths are in points."""

ACCENT_COLOR = "#e8590c"
LOSS_COLOR = "#1864ab"
TEXT_COLOR = "#212529"
MUTED_COLOR = "#6c757d"
BORDER_COLOR = "#ced4da"
BACKGROUND_COLOR = "#f8f9fa"
# White text is legible on each, and the first few are the most distinct, also under red-green color blindness.
PALETTE = "#d9480f", "#1971c2", "#087f5b", "#9c36b5", "#a07400", "#d6336c", "#1098ad", "#6b3e1e", "#5c940d", "#2b2d8f"

MARGIN = 14.0
WIDTH = 692.0  # between the margins
GAP = 16.0  # between panels
COLUMN_WIDTH = (WIDTH - 2 * GAP) / 3
TAG_HEIGHT = 14.0  # a tag is the colored label of a region's box
