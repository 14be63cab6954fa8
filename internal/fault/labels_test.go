package fault

import "testing"

func TestLabelsRenumberRanksAndNothingElse(t *testing.T) {
	labels := &Labels{Ranks: []int{10, 11, 12, 13, 14, 15, 16, 17, 18, 19}}
	for text, want := range map[string]string{
		"rank 1: timed out: rank 0's call, on 2 ranks, had 3 float32": "rank 11: timed out: rank 10's call, on 2 ranks, had 3 float32",
		"Bcast(2 int8, root 1) and rank 2, 4 bytes":                   "Bcast(2 int8, root 11) and rank 12, 4 bytes",
		"ranks 0 and 3 are cut off":                                   "ranks 10 and 13 are cut off",
		Ranks([]int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}):                    "ranks 10, 11, 12, 13, 14, 15, 16, 17 and 2 more",
		"root 99 is not a rank: use 0 to 9":                           "root 99 is not a rank: use 0 to 9",
	} {
		if got := labels.Text(text); got != want || (*Labels)(nil).Text(text) != text {
			t.Errorf("%q became %q", text, got)
		}
	}
}
