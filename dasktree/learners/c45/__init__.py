"""ID3 (Quinlan 1986) and C4.5 (Quinlan 1993)."""
