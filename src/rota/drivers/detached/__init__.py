"""`rota detached`: makers and trainers at the same time. The only package that imports Ray.

The command's own process decides who does what, and keeps the books. Workers only answer its calls.
"""
