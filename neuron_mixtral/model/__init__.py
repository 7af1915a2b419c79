"""The decoder's mathematics.

Shapes: B rows, Q new tokens a row, T tokens in all, C cache cells read, R cells in a ring,
H hidden size, D head size, E experts, K experts a token, I expert width, V vocabulary.
Head counts, I and V are one rank's share unless a comment says otherwise.
"""
