package control

import (
	"encoding/hex"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/ports"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A Job holds the job-wide values that a rank needs to start its control plane.
type Job struct {
	wire.Credential
	// Silence is how long a peer's host may not answer before the link is redialled, with a warning. Zero means wire.SilentAfter.
	Silence time.Duration
	// SocketDir is the directory of the job's Unix sockets. If it is empty, they are in the abstract namespace.
	SocketDir string
	// Ports is where the listener and the closed port come from.
	Ports ports.Pool
	// Labels are nil unless the job is one group of a larger one.
	Labels *phrase.Labels
}

// Socket is the address of one of the job's Unix sockets. It does not reveal the key.
func (j Job) Socket(name ...string) string {
	file := "hiercoll-" + hex.EncodeToString(j.Key.Derive(append(name, "socket")...)[:12])
	if j.SocketDir == "" {
		return "@" + file
	}
	dir, _ := filepath.Abs(j.SocketDir) // on failure, listening fails and says so
	return filepath.Join(dir, file)
}

// removeStaleSockets removes the socket files that killed ranks of earlier jobs have left.
func (j Job) removeStaleSockets() {
	if j.SocketDir == "" {
		return
	}
	entries, _ := os.ReadDir(j.SocketDir) // on failure, listening fails and says so
	for _, entry := range entries {
		// Skip new sockets: a live socket also refuses connections between bind and listen.
		info, err := entry.Info()
		if err != nil || entry.Type() != fs.ModeSocket || !strings.HasPrefix(entry.Name(), "hiercoll-") || time.Since(info.ModTime()) < time.Minute {
			continue
		}
		path := filepath.Join(j.SocketDir, entry.Name())
		if conn, err := net.Dial("unix", path); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // another rank may have been first
		}
	}
}

// keyOf binds a handshake to one rank, so that no other can answer for it.
func (j Job) keyOf(rank int) wire.Credential {
	return j.For("rank", strconv.Itoa(rank))
}
