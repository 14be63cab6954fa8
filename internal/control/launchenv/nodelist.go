package launchenv

import (
	"fmt"
	"regexp"
)

var (
	firstEntry = regexp.MustCompile(`^(?:[\w.-]|\[\d+(?:[-,]\d+)*\])+(?:,|$)`)
	numberSet  = regexp.MustCompile(`\[(\d+)[^\]]*\]|,$`)
)

// FirstHost returns the first host of a Slurm node list: node001 of "node[001,007-015],x".
func FirstHost(list string) (string, error) {
	entry := firstEntry.FindString(list)
	if entry == "" {
		return "", fmt.Errorf("%.64q is not a list of nodes", list)
	}
	return numberSet.ReplaceAllString(entry, "$1"), nil
}
