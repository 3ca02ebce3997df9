#!/bin/bash
#: refused() { if sbatch --hold "$@" >/dev/null; then echo "accepted: $*"; else echo "refused: $*"; fi; }
#: for flags in --time=90m --time=1.5 --mem=1GiB --mem=1.5G '--mem=1 --mem-per-cpu=1' --nodes=x --bogus --n=1 \
#:     --partition=absent --array=5-1 --signal=NOPE --dependency=before:1; do
#:     refused $flags job.sbatch
#: done
#: sed 's/$/\r/' job.sbatch >.crlf; sed 1d job.sbatch >.bare; sed '1a#SBATCH -J <job name>' job.sbatch >.stray; : >.empty
#: for file in .crlf .bare .stray .empty .absent; do refused $file; done
true
