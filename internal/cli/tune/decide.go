package tune

import (
	"fmt"
	"math"
	"strings"

	"github.com/hiercoll/hiercoll/internal/config"
)

// best returns the candidate that is fastest over the sizes from..to, and by how
// much it beats auto in its worst round. That is 0, auto itself, unless the margin is clear.
func best(times [rounds][][]float64, from, to int) (winner int, gain float64) {
	gain = margin
	for candidate := range times[0] {
		worst := math.Inf(1)
		for _, round := range times {
			logs := 0.0
			for size := from; size < to; size++ {
				logs += math.Log(round[0][size] / round[candidate][size])
			}
			worst = min(worst, math.Exp(logs/float64(to-from)))
		}
		if worst > gain {
			winner, gain = candidate, worst
		}
	}
	return winner, gain
}

// decide returns the setting's value, and the most that it gains.
func (t trial) decide(times [rounds][][]float64) (value string, gain float64) {
	if !t.bySize {
		winner, gain := best(times, 0, len(t.sizes))
		return t.candidates[winner], gain
	}
	// A measured size stands for those from half of it to twice it, and the last for all above.
	var ranges []string
	for from := 0; from < len(t.sizes); {
		winner, to := -1, from
		for ; to < len(t.sizes); to++ {
			next, nextGain := best(times, to, to+1)
			if winner >= 0 && next != winner {
				break
			}
			winner, gain = next, max(gain, nextGain)
		}
		end := ""
		if to < len(t.sizes) {
			end = config.FormatSize(t.sizes[to] / 2)
		}
		if winner > 0 {
			ranges = append(ranges, fmt.Sprintf("%s:%s-%s", t.candidates[winner], config.FormatSize(t.sizes[from]/2), end))
		}
		from = to
	}
	if len(ranges) == 0 {
		return auto, gain
	}
	return strings.Join(ranges, ","), gain
}
