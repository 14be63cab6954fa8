//go:build system

package startup

import (
	"slices"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestTutorialOnTwoHosts(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	env, bin := tutorialEnv(t)
	// The tutorial's commands have no --ssh, so the test's keys come from an ssh that is first on the PATH.
	options := strings.TrimPrefix(startSSH(t, 2), "--ssh=ssh")
	testkit.WriteFile(t, bin+"/ssh", "#!/bin/sh\nexec '"+testkit.NeedProgram(t, "ssh", "openssh-client")+"'"+options+` "$@"`+"\n")

	steps := tutorialSteps(t)
	steps[0].check(t, env) // it installs hiercoll
	steps = slices.DeleteFunc(steps, func(s tutorialStep) bool { return !s.needsHosts() })
	if len(steps) == 0 {
		t.Fatal("the tutorial has no steps for two hosts")
	}
	for _, step := range steps {
		step.check(t, env, "a login script\n", "says hello\n") // the sshd of startSSH prints these
	}
}
