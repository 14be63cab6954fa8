package hier

import "github.com/hiercoll/hiercoll/internal/config"

// transport names the communicator's transport, and why it was chosen.
func (c *Comm) transport() Choice { return predictTransport(c.settings) }

func predictTransport(*config.Config) Choice {
	return Choice{"tcp", "it is the only transport between nodes"}
}
