"""float32 as two float16 pieces, into which a pass splits each operand beforehand."""
