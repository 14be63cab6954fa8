package startup

import (
	"crypto/rand"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// startAtHome starts a rank with no token.
func startAtHome(t *testing.T, home string, rank, size int, addr string, env ...string) *testkit.Process {
	return testkit.Start(t, byHand(rank, size, addr, append(env, "HIER_TOKEN=", "HOME="+home)...), sum...)
}

func TestRanksThatShareAHomeNeedNoToken(t *testing.T) {
	t.Parallel()
	home, addr := t.TempDir(), freeAddr(t)
	var ranks testkit.Job
	for rank := range 6 {
		ranks = append(ranks, startAtHome(t, home, rank, 6, addr, "HIER_ENCRYPT=on"))
	}
	wantSums(t, ranks.Ends(0), 6, 6, 6, 6, 6, 6)
	files, _ := filepath.Glob(home + "/.hiercoll/*")
	if info, err := os.Stat(home + "/.hiercoll/key"); err != nil || info.Mode().Perm() != 0o600 || len(files) != 1 {
		t.Errorf("the key is %v, %v, among %q", info, err, files)
	}
}

func TestAnotherUsersRankIsRefused(t *testing.T) {
	t.Parallel()
	home, addr := t.TempDir(), freeAddr(t)
	root := startAtHome(t, home, 0, 2, addr)
	startAtHome(t, t.TempDir(), 1, 2, addr).Ends(1, "has another key", "~/.hiercoll/key", "HIER_TOKEN")
	wantSums(t, testkit.Job{root, startAtHome(t, home, 1, 2, addr)}.Ends(0), 2, 2)
}

func TestRankZeroSaysThatItHasRefusedARank(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	testkit.Job{startAtHome(t, t.TempDir(), 1, 2, addr), startAtHome(t, t.TempDir(), 0, 2, addr, "HIER_TIMEOUT=5s")}.Ends(1, "another key", "~/.hiercoll/key")
}

func TestRankZeroSaysThatARankHasAnotherVersion(t *testing.T) {
	t.Parallel()
	addr := freeAddr(t)
	rankZero := startAtHome(t, t.TempDir(), 0, 2, addr, "HIER_TIMEOUT=3s")
	for began := time.Now(); time.Since(began) < time.Minute; time.Sleep(10 * time.Millisecond) {
		if conn, err := net.Dial("tcp", addr); err == nil {
			defer conn.Close()
			_, _ = conn.Write(append([]byte("hiercoll"), make([]byte, 36)...)) // a greeting of protocol 0; rank 0 shows whether it came
			break
		}
	}
	rankZero.Ends(1, "another version of hiercoll")
}

func TestAKeyFileThatCannotServeIsAnError(t *testing.T) {
	t.Parallel()
	homeWith := func(key string, mode os.FileMode) string {
		home := t.TempDir()
		if os.Chmod(testkit.WriteFile(t, home+"/.hiercoll/key", key), mode) != nil {
			t.Fatal("cannot make the key")
		}
		return home
	}
	for home, want := range map[string]string{
		"": "$HOME is not defined", t.TempDir() + "/none": "no such file", homeWith(rand.Text(), 0o644): "other users have access", homeWith("\n", 0o600): "under 16 characters",
	} {
		startAtHome(t, home, 0, 2, freeAddr(t), "HIER_TIMEOUT=2s").Ends(1, want, "HIER_TOKEN", "openssl rand")
	}
	key, addr := rand.Text(), freeAddr(t)
	wantSums(t, testkit.Job{startAtHome(t, homeWith(key, 0o400), 0, 2, addr), startAtHome(t, homeWith("\ufeff "+key+"\r\n\r\n", 0o600), 1, 2, addr)}.Ends(0), 2, 2)
}

func TestAJobOnAUnixSocketNeedsNoHome(t *testing.T) {
	t.Parallel()
	addr := "@" + rand.Text()
	wantSums(t, testkit.Job{startAtHome(t, "", 0, 2, addr, "HIER_ENCRYPT=on", "HIER_NODE=a"), startAtHome(t, "", 1, 2, addr)}.Ends(0), 1, 1)
}
