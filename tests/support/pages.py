"""What the browser tests share: the widths of screens, and text that must stay text."""

MARKUP = "<script>alert(1)<\\script><img src=x onerror=alert(2)><b>bold"
LAPTOP, PHONE = 1366, 390
