"""Follows a few blocks of a launch, for what they do and not for what they compute. Nothing here is a time.

Only the instructions that steer a kernel run: those behind its branches, addresses and barriers. The rest are
counted, so a sample costs little and needs no data.

sample.py    what a sample holds
sampler.py   takes over launches, and chooses the clusters to follow
skeleton.py  a kernel cut down to what steers it
probes.py    what each instruction that touches memory or waits adds to a trace
recorder.py  the trace of the running cluster
traffic.py   its global sectors: those requested, those that miss L1, and the distinct ones
"""
