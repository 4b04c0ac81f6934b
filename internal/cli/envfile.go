package cli

import (
	"os"

	caddycmd "github.com/caddyserver/caddy/v2/cmd"
	"github.com/spf13/cobra"
)

// loadEnvFiles runs Caddy's "environ" command with its output off, since Caddy offers its parser in no other way.
func loadEnvFiles(files []string) error {
	if len(files) == 0 {
		return nil
	}
	environ := new(cobra.Command)
	caddycmd.Commands()["environ"].CobraFunc(environ)
	if err := environ.Flags().Lookup("envfile").Value.(interface{ Replace([]string) error }).Replace(files); err != nil {
		return err
	}
	stdout := os.Stdout
	defer func() { os.Stdout = stdout }()
	os.Stdout = nil
	return environ.RunE(environ, nil)
}
