#!/bin/sh -e
echo before
false
echo after
