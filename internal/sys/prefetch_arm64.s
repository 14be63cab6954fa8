//go:build !purego

#include "textflag.h"

TEXT ·Prefetch(SB), NOSPLIT, $0-24
	MOVD memory_base+0(FP), R0
	MOVD memory_len+8(FP), R1
	ADD  R0, R1
	B    test

line:
	PRFM (R0), PLDL1KEEP
	ADD  $64, R0

test:
	CMP R1, R0
	BLO line
	RET

TEXT ·PrefetchToWrite(SB), NOSPLIT, $0-24
	MOVD memory_base+0(FP), R0
	MOVD memory_len+8(FP), R1
	ADD  R0, R1
	B    test

line:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0

test:
	CMP R1, R0
	BLO line
	RET
