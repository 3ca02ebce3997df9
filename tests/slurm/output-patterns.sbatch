#!/bin/bash
#SBATCH -N2 -o p_%s_%N_%n_%3t_%a_%%.txt
echo here
