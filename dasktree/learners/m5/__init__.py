"""The model trees M5 (Quinlan 1992) and M5' (Wang and Witten 1996), whose leaves are linear models."""
