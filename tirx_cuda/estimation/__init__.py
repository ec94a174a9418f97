"""`tc.estimate`: runs a function on an emulated GPU that only samples its launches, and models those.

api.py        `estimate`
stand_ins.py  copies of its arguments, and memory for meta tensors
page.py       an estimate as one HTML page
"""
