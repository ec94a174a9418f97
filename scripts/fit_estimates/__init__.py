"""Fits the constants of `tc.estimate` to times measured on real GPUs, and prints its errors.

pip install scipy matplotlib
pip install --no-deps tirx-kernels==0.1.2.post1 sglang==0.5.14

python -m scripts.fit_estimates sample ROWS --tirx-kernels            # B200; about 40 minutes
python -m scripts.fit_estimates sample ROWS --sglang TIMINGS          # H100
python -m scripts.fit_estimates sample ROWS --report report.json      # from the GPU check
python -m scripts.fit_estimates fit ROWS [--write] [--plot docs/estimates.svg]

ROWS is a folder of your own, which keeps each row's samples. TIMINGS has prefill.csv.gz and decode.csv.gz:
aiconfigurator's tables, with the columns gpu, kernel, batch, length, heads, kv_heads, head_dim, window and
microseconds.
"""
